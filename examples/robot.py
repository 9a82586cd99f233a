"""A robot that reaches goals among hazards: train, replay and export. Needs the `onnx` extra."""

import surefoot as sf

if __name__ == "__main__":
    run = sf.train("SafetyPointGoal1-v0", {"cost": 25}, out="runs/robot")
    print(run.certificate.verdict, run.certificate.return_, run.certificate.costs["cost"])
    print(sf.replay(run, "runs/robot/episode.gif", steps=500), sf.export(run, "runs/robot/policy.onnx"))
