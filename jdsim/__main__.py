from jdsim.cli import main

main()
