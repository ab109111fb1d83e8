from securefed.cli import main

main()
