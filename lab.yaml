# A setting comes from its flag, else NIGHTLAB_<NAME>, else this file. These are the defaults.
version: 1

# Runs are compared only where these agree.
budget: 300       # seconds of training for each run
device: auto      # auto, cpu, cuda or mps
data:             # builtin, climbmix, tinystories or a path. Empty: climbmix on CUDA, else builtin
num_shards: 10    # ClimbMix shards to train on
context:          # tokens in a row. Empty: 2048 on CUDA, else 512
vocabulary: 8192

agent: search     # search, or cmd:COMMAND
seed:             # Empty: a fresh one for each run

# Seconds before a hung process is killed.
startup_limit: 600
scoring_limit: 600
agent_limit: 1800

cache: ~/.cache/nightlab   # prepared data and compiled code, shared between labs
download_workers: 8
