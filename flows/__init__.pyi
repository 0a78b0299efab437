from .recovery import recover as recover
from .retraining import retrain as retrain
from .sweeping import sweep as sweep
from .training import train as train
