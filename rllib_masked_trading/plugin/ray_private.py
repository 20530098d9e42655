"""Every private part of Ray that this package uses, each with its reason."""

# Settings that RLlib keeps under a private name, and that the array algorithms honour or refuse.
HONOURED_SETTINGS = (
    *("_train_batch_size_per_learner", "_model_config", "_rl_module_spec", "_learner_class"),
    *("_validate_config", "_use_msgpack_checkpoints"),
)
# A config's attributes that are RLlib's own notes, and no settings.
BOOKKEEPING = ("_is_frozen", "_per_module_overrides", "_prior_exploration_config")
