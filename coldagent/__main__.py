from coldagent.cli import main

main()
