"""ROTA_STEP="SRUN_HOST SRUN_PORT NODE_INDEX" python -I -m rota_agent.stepd"""

from rota_agent.stepd.daemon import main

if __name__ == "__main__":
    main()
