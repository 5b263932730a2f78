from rewarm_worker.main import main

main()
