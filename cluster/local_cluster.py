"""The same as `python -m rllib_masked_trading.workflows.local_cluster`."""

from rllib_masked_trading.workflows.local_cluster import main

if __name__ == "__main__":
    main()
