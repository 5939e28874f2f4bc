"""A cloud in simulated time. The launcher and the workers' leases are the real ones."""

import json
import math
import random
import re
import shlex
from pathlib import Path

from launch.tpu.accelerator import Accelerator
from launch.tpu.gcloud import Answer
from launch.tpu.life_cycle import Job, Launch
from launch.tpu.pod import Pod
from launch.tpu.protocol import LOST, RUNNING, Lease, Report, Terms
from launch.tpu.rental import Order, Rental
from tools.clusters import stand_in
from tools.clusters.tpu_service import Refusal, Service

TICK, MINUTE, HOUR = 10, 60, 3600
ACTIVE = [("WAITING_FOR_RESOURCES", MINUTE), ("PROVISIONING", 3 * MINUTE), ("ACTIVE", math.inf)]
CHECKPOINT_EVERY = 10 * MINUTE  # A step takes a second.


class Killed(BaseException):
    """The launcher's machine has died."""


class Worker:
    def __init__(self, world, script):
        record = json.loads(re.search(r"printf %s '(.*)' >pod.json", script)[1])
        self.world, self.lease = world, Lease(Terms(*record["terms"]), world.now)
        self.report, self.since, self.has_archive = Report(), world.now, False
        self.down_until = self.busy_until = world.now + 40

    @property
    def is_up(self):
        return self.world.now >= self.down_until

    def run(self, command):
        world = self.world
        if not self.is_up or world.now < world.ssh_down_until:
            return Answer(255, "", "Connection timed out")
        verb, *words = shlex.split(command.partition("launch.tpu.worker")[2])
        if verb == "report":
            if words:
                self.lease = self.lease.renew(Terms(*json.loads(words[0])), world.now)
            return Answer(0, self.report._replace(used=self.lease.used(world.now)).line(), "")
        is_new = verb == "install" and self.has_archive and self.report.attempt != words[0]
        if is_new or (verb == "train" and self.report[:3] == (words[0], "install", "0")):
            world.note_kill()
            self.report, self.since = Report(words[0], verb, RUNNING), world.now
            self.has_archive = False
        return Answer(0, "", "")

    def receive(self, source, target):
        self.has_archive = self.is_up
        return Answer(0, "", "")

    def end(self, status):
        if self.report.status == RUNNING:
            self.report = self.report._replace(status=str(status), step=self.world.saved)

    def destroy(self):
        self.down_until = math.inf

    def tick(self):
        world, waited = self.world, self.world.now - self.since
        if self.report.status == RUNNING:
            self.busy_until = world.now
            if self.report.phase == "install" and waited > world.install_seconds:
                self.end(0)
            elif self.report.phase == "train" and not world.is_training and waited > 300:
                self.end(1)  # The others never came, or have gone.
        verdict = self.lease.verdict(world.now, self.report, self.busy_until)
        if verdict == "stop":
            world.stop()
        elif verdict == "delete":
            world.call(["compute", "tpus", "queued-resources", "delete", "pod"])


class World:
    def __init__(self, steps=2 * HOUR, hours=100, slices=1, seed=0, **order):
        self.now, self.rng, self.steps = 0.0, random.Random(seed), steps
        self.step = self.saved = 0
        self.failures = {}  # By step, the statuses with which training fails there, once each.
        self.install_seconds, self.error_rate = 2 * MINUTE, 0
        self.api_down_until = self.ssh_down_until = 0
        self.service = Service(
            lambda script, *_: Worker(self, script), self.time, lambda: ACTIVE, self._refusal
        )
        accelerator = Accelerator.parse("v5e-8", slices)
        self.order = Order(accelerator, hours * accelerator.chips, **order)
        self.agenda = []  # Times, and what happens then.
        self.is_launcher_dead = False
        self.billed, self.pod_seconds, self.longest_pod, self.healthy_kills = 0, 0, 0, 0

    def launch(self, retries=2, identity="job"):
        self.is_launcher_dead, self.billed = False, 0
        job = Job(Path(__file__), identity, self.saved, lambda: self.saved == self.steps, retries)
        pod = Pod("pod", "us-west4-a", "project", self._gcloud)
        Launch(Rental(pod, self.order, self), job).run()

    def at(self, seconds, event, *arguments):
        self.agenda = sorted([*self.agenda, (seconds, event, arguments)], key=lambda x: x[0])

    def time(self):
        return self.now

    def sleep(self, seconds):
        if not self.is_launcher_dead:
            self.go_on(seconds)
        if self.is_launcher_dead:
            raise Killed

    def go_on(self, seconds):
        for _ in range(math.ceil(seconds / TICK)):
            self.now += TICK
            assert self.now < 1000 * HOUR, "This never ends."
            while self.agenda and self.agenda[0][0] <= self.now:
                _, event, arguments = self.agenda.pop(0)
                event(*arguments)
            self.service.tick()
            self._bill()
            self._train()
            for worker in self.service.workers:
                if worker.is_up:
                    worker.tick()

    @property
    def is_training(self):
        workers = self.service.workers
        is_one = len({worker.report.attempt for worker in workers}) == 1
        return is_one and all(worker.is_up and worker.report.is_training for worker in workers)

    def call(self, words):
        was_training = self.is_training
        answer = stand_in.gcloud(self.service, words)
        self.healthy_kills += was_training and not self.service.workers
        return answer

    def note_kill(self):
        self.healthy_kills += self.is_training

    def stop(self):
        """SIGTERM."""
        if self.is_training:
            self.saved = self.step
            self._end(42)

    def kill_launcher(self):
        self.is_launcher_dead = True

    def preempt(self):
        if self.service.state == "ACTIVE":
            self.service.preempt(2 * MINUTE)

    def maintain(self):
        """One worker goes away for five minutes, and comes back empty."""
        if workers := self.service.workers:
            if self.service.resource["tpu"]["nodeSpec"][0]["node"]["autocheckpointEnabled"]:
                self.stop()
            worker = self.rng.choice(workers)
            self._end(1)
            worker.report = self.rng.choice([Report(), worker.report._replace(status=LOST)])
            worker.down_until = worker.busy_until = max(worker.down_until, self.now + 5 * MINUTE)

    def lose_a_worker(self):
        """For good. The request stays active."""
        if self.service.workers:
            self._end(1)
            self.service.workers[-1].destroy()

    def outage(self, part, seconds):
        setattr(self, f"{part}_down_until", self.now + seconds)

    def _gcloud(self, words):
        self.sleep(TICK * (self.rng.random() < 0.2))
        return self.call(words)

    def _refusal(self, call):
        fails = self.now < self.api_down_until or self.rng.random() < self.error_rate
        return Refusal(503, "Try again") if fails else None

    def _bill(self):
        if self.service.state != "ACTIVE":
            self.pod_seconds = 0
        elif self.now >= self.api_down_until:  # In an outage, nobody could delete it.
            self.billed, self.pod_seconds = self.billed + TICK, self.pod_seconds + TICK
            self.longest_pod = max(self.longest_pod, self.pod_seconds)

    def _train(self):
        if not self.is_training:
            self.step = self.saved
            return
        self.step += TICK
        if self.step in self.failures:
            self._end(self.failures[self.step].pop())
            self.failures = {step: left for step, left in self.failures.items() if left}
        elif self.step == self.steps or self.step % CHECKPOINT_EVERY == 0:
            self.saved = self.step
        if self.step >= self.steps and self.is_training:
            self._end(0)

    def _end(self, status):
        for worker in self.service.workers:
            if worker.report.is_training:
                worker.end(status)
