import sys

from zdoctor.cli.main import main

sys.exit(main())
