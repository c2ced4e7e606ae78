# Olmo-3-7B-Instruct.
name: allenai/Olmo-3-7B-Instruct
