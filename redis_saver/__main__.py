from redis_saver.cli import main

raise SystemExit(main())
