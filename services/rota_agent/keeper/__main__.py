"""python -I -S keeper/__main__.py LOCK_FD LISTENER_FD"""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.abspath(os.path.join(__file__, "..", "..", "..")))
    from rota_agent.keeper.server import main

    main(*map(int, sys.argv[1:]))
