"""A trainer sends its weights to inference workers. One of them is killed, and rejoins."""

import multiprocessing
import tempfile

import torch

import peerlane as pl

DEVICE = "cuda:0" if torch.cuda.is_available() else "host"
WHERE = DEVICE.replace("host", "cpu")
STEPS, KILLED_AT, BACK_AT = 6, 2, 3


def make_model() -> torch.nn.Module:
    layers = torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 16)
    return torch.nn.Sequential(*layers).to(WHERE)


def answer(model: torch.nn.Module) -> bytes:
    return bytes(model(torch.eye(16, device=WHERE)).detach().cpu().numpy())


def serve(name: str, trainer: str, first_step: int) -> None:
    """The step is the id, so the two sides stay in step across a restart."""
    model = make_model()
    with pl.Runtime([DEVICE], name=name) as rt:
        rt.add_peer("trainer", trainer)
        rt.send_message(STEPS + first_step, b"ready", peer="trainer").get()
        for step in range(first_step, STEPS):
            rt.device(0).receive(step, model.state_dict(), peer="trainer").wait()
            rt.send_message(step, answer(model), peer="trainer").wait_for(pl.forever)


def train(rt: pl.Runtime) -> None:
    def start(name: str, step: int) -> multiprocessing.process.BaseProcess:
        spawn = multiprocessing.get_context("spawn")
        worker = spawn.Process(target=serve, args=(name, rt.address(), step), daemon=True)
        rt.add_peer(name)
        worker.start()
        return worker

    workers = {name: start(name, 0) for name in ("worker0", "worker1")}
    for name in workers:
        rt.receive_message(STEPS, peer=name, timeout=120).get()
    model = make_model()
    update = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        x = torch.randn(64, 16, device=WHERE)
        torch.nn.functional.mse_loss(model(x), x).backward()
        update.step()
        update.zero_grad()
        if step == KILLED_AT:
            workers["worker1"].kill()
            workers["worker1"].join()
        if step == BACK_AT:
            workers["worker1"] = start("worker1", step)
            rt.receive_message(STEPS + step, peer="worker1", timeout=120).get()
        weights = model.state_dict()
        sends = {name: rt.device(0).send(step, weights, peer=name) for name in workers}
        for name, sent in sends.items():
            try:
                route = sent.get().route
                if rt.receive_message(step, peer=name).get() != answer(model):
                    raise SystemExit(f"step {step}: {name} does not answer as the trainer does")
                print(f"step {step}: {name} is up to date, by {route}")
            except pl.PeerLost as error:
                print(f"step {step}: going on without {name}: {error}")
    for worker in workers.values():
        worker.join()


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        pl.Runtime([DEVICE], name="trainer", listen=f"unix:{folder}/socket", peer_timeout=3) as rt,
    ):
        train(rt)


if __name__ == "__main__":
    main()
