from t2spo_ray import Trajectory, make_algorithm

SETTINGS = ["estimator.min_support=2"]
BATCH = [
    Trajectory("Open the safe.", ["A door.", "A safe.", "It opens."], ["enter", "open safe"], "success", group=0),
    Trajectory("Open the safe.", ["A door.", "A wall.", "A wall."], ["turn", "wait"], "failure", group=0),
]

if __name__ == "__main__":
    for name in ("t2spo-gae", "t2spo-graph", "t2spo"):
        algorithm = make_algorithm(name, [*SETTINGS, "estimator.features=words"])
        algorithm.advantages(BATCH)
        algorithm.advantages(BATCH)
        algorithm.save(f"algorithms/{name}")
