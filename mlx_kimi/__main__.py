from mlx_kimi.cli import main

main(prog_name="mlx_kimi")
