from cellfed.cli import main

main()
