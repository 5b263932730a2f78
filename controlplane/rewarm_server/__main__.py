from rewarm_server.main import main

main()
