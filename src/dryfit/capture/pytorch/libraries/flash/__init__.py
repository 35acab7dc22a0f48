"""Stand-ins for the modules of flash-attn (github.com/Dao-AILab/flash-attention), with its names and signatures."""
