from ctrdist.cli import main

raise SystemExit(main())
