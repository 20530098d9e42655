from rllib_masked_trading.cli import main

main()
