from hpcsim.cli.main import main

main()
