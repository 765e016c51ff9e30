from jdsim.cli.app import main

main()
