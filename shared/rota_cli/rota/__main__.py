import sys

from rota_cli.rota import main

sys.exit(main())
