from pdecode.cli import main

main()
