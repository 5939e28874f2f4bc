"""The TPU launcher in a simulated cloud: one fault at a time, and then many at random."""

import contextlib
import logging
import math
import random

import pytest

from distmeta.core.errors import DistmetaError, InputError
from launch.tpu.gcloud import Answer
from launch.tpu.protocol import FINAL_SECONDS, IDLE_SECONDS, Lease
from tests.launch.simulation import ACTIVE, HOUR, MINUTE, Killed, Worker, World
from tools.clusters.tpu_service import NO_CAPACITY, Refusal

ONE_POD, TWO_PODS = ["create", "delete"], ["create", "delete"] * 2


def finished(world, **options):
    world.launch(**options)
    assert (world.saved, world.healthy_kills, world.service.state) == (world.steps, 0, "ABSENT")
    return world.service.events


def with_fates(world, *fates):
    queue = iter(fates)
    world.service.fate = lambda: next(queue, ACTIVE)
    return world


def killed_at(world, seconds):
    world.at(seconds, world.kill_launcher)
    with pytest.raises(Killed):
        world.launch()
    return world


def test_an_ssh_that_reaches_nobody_and_exits_0_harms_no_job():
    world = World()
    world.service.refusal = lambda call: (
        Refusal(503, "") if call == "prepare" and 0.5 * HOUR < world.now < 1.5 * HOUR else None
    )
    assert finished(world, retries=0) == ONE_POD


def test_a_dead_worker_costs_one_pod():
    world = World()
    world.at(HOUR, world.lose_a_worker)
    assert finished(world, retries=1) == TWO_PODS


def test_a_pod_that_is_dead_all_over_is_replaced():
    def die():
        world.service.health = "TIMEOUT"
        for worker in world.service.workers:
            worker.destroy()

    (world := World()).at(HOUR, die)
    assert finished(world) == TWO_PODS


def test_workers_that_ssh_never_reaches_cost_one_pod_and_give_the_cause():
    (world := World()).outage("ssh", math.inf)
    with pytest.raises(DistmetaError, match="Connection timed out"):
        world.launch()
    assert world.service.events == ONE_POD


def test_a_launcher_with_no_ssh_leaves_an_earlier_ones_job_alone():
    (world := killed_at(World(), HOUR)).outage("ssh", math.inf)
    with pytest.raises(DistmetaError, match="No worker answers"):
        world.launch()
    assert world.is_training


def test_hours_of_provisioning_are_waited_out():
    world = with_fates(World(wait_seconds=HOUR), [("PROVISIONING", 5 * HOUR), ACTIVE[-1]])
    assert finished(world) == ONE_POD


def test_an_interrupt_while_provisioning_waits_until_it_can_delete():
    def interrupt():
        raise KeyboardInterrupt

    world = with_fates(World(), [("PROVISIONING", 3 * HOUR), ACTIVE[-1]])
    world.at(HOUR, interrupt)
    with pytest.raises(KeyboardInterrupt):
        world.launch()
    assert (world.service.events, world.billed < MINUTE) == (ONE_POD, True)


def test_no_capacity_is_asked_for_again_until_the_wait_is_over():
    none = [(NO_CAPACITY, 0)]
    assert finished(with_fates(World(), none, none)) == ONE_POD * 3
    world = with_fates(World(wait_seconds=HOUR), *[none] * 1000)
    with pytest.raises(DistmetaError, match="60 minutes: There is no more capacity"):
        world.launch()
    assert world.service.state == "ABSENT"


def test_a_request_that_is_at_fault_is_made_once():
    world = with_fates(World(), [({"code": 3, "message": "No such network"}, 0)])
    with pytest.raises(InputError, match="No such network"):
        world.launch()
    assert world.service.events == ONE_POD


def test_maintenance_is_announced_and_is_no_crash():
    world = World()
    for hours in (0.3, 0.6, 0.9, 1.2):
        world.at(hours * HOUR, world.maintain)
    assert finished(world, retries=0) == ONE_POD
    assert world.billed < world.steps + 4 * 9 * MINUTE + 5 * MINUTE  # No step is taken twice.


def test_only_crashes_with_no_checkpoint_between_them_add_up():
    world = World()
    world.failures = {step: [1, 1] for step in range(900, world.steps, 1200)}
    assert finished(world) == ONE_POD
    (world := World()).failures = {900: [1] * 4}
    with pytest.raises(DistmetaError, match="after 3 failures"):
        world.launch()
    assert (world.failures, world.service.events) == ({900: [1]}, ONE_POD)


def test_the_limit_counts_all_pods_and_the_job_saves_before_it():
    world = World(steps=10 * HOUR, hours=2, keep=True)
    world.at(HOUR, world.preempt)
    with pytest.raises(DistmetaError, match="limit of 16 chip-hours"):
        world.launch()
    assert 110 * MINUTE < world.billed <= 2 * HOUR
    assert (world.healthy_kills, world.saved > 90 * MINUTE) == (0, True)
    assert world.service.events == TWO_PODS


@pytest.mark.parametrize(
    ("death", "steps", "failures", "most"),
    [
        (MINUTE, HOUR, {}, IDLE_SECONDS),
        (20 * MINUTE, HOUR, {}, HOUR + FINAL_SECONDS),
        (20 * MINUTE, HOUR, {1800: [1]}, 1800 + IDLE_SECONDS),
        (20 * MINUTE, 10 * HOUR, {}, 3 * HOUR - 5 * MINUTE),
    ],
)
def test_a_pod_without_a_launcher_deletes_itself(death, steps, failures, most):
    (world := World(steps, hours=3)).failures = failures
    killed_at(world, death).go_on(20 * HOUR)
    assert (world.service.events, world.healthy_kills) == (ONE_POD, 0)
    assert most - MINUTE <= world.billed <= most + 5 * MINUTE


def test_a_second_launcher_takes_over_the_job_and_its_count():
    world = killed_at(World(steps=10 * HOUR, hours=2), HOUR)
    with pytest.raises(InputError, match="other arguments"):
        world.launch(identity="other")
    world.at(1.5 * HOUR, world.preempt)
    with pytest.raises(DistmetaError, match="limit"):
        world.launch()
    assert (world.healthy_kills, world.billed <= 65 * MINUTE) == (0, True)


def test_a_request_or_a_pod_of_another_launch_is_left_to_it():
    world = killed_at(World(), 40)
    with pytest.raises(InputError, match="taken by another"):
        world.launch(identity="other")

    def intrude():
        for worker in world.service.workers:
            worker.report = worker.report._replace(attempt="other-1")

    world.at(HOUR, intrude)
    with pytest.raises(InputError, match="taken by another"):
        world.launch()
    assert (world.is_training, world.service.events) == (True, ["create"])


def test_a_job_that_keeps_interrupting_itself_is_given_up():
    (world := World()).failures = {300: [42] * 100}
    with pytest.raises(DistmetaError, match="Giving up"):
        world.launch(retries=0)
    assert len(world.failures[300]) == 94


def test_a_worker_that_dies_after_the_end_is_no_failure():
    (world := World()).at(world.steps + 6 * MINUTE, world.outage, "ssh", 2 * MINUTE)
    world.at(world.steps + 7.9 * MINUTE, world.lose_a_worker)
    world.order = world.order._replace(keep=True)  # So that no guard steps in.
    world.launch(retries=0)
    assert (world.saved, world.service.events.count("create")) == (world.steps, 1)


def test_the_launcher_keeps_the_limit_if_the_guards_do_not(monkeypatch):
    monkeypatch.setattr(Lease, "verdict", lambda *_: "wait")
    with pytest.raises(DistmetaError, match="limit of 8 chip-hours"):
        (world := World(hours=1)).launch()
    assert (55 * MINUTE < world.billed <= HOUR, world.service.events) == (True, ONE_POD)


def test_a_bundle_that_never_arrives_is_given_up_with_the_cause(monkeypatch):
    monkeypatch.setattr(Worker, "receive", lambda *_: Answer(1, "", "No space left"))
    with pytest.raises(DistmetaError, match="does not reach the workers:\nNo space left"):
        (world := World()).launch()
    assert (world.billed < 20 * MINUTE, world.service.events) == (True, ONE_POD)


def test_a_worker_that_hangs_on_after_another_has_failed_is_started_anew():
    def fail():
        failed, stuck = world.service.workers
        failed.end(1)
        stuck.since = math.inf  # It never gives up on the other.

    (world := World()).at(HOUR, fail)
    assert finished(world) == ONE_POD


def test_a_finished_run_requests_nothing():
    finished(world := World())
    assert finished(world) == ONE_POD


@pytest.mark.parametrize("seconds", [40, 4.5 * MINUTE, HOUR])  # Queued, booting and training.
def test_a_pod_that_the_user_deletes_does_not_come_back(seconds):
    (world := World()).at(seconds, world.service.delete, "pod")
    with pytest.raises(DistmetaError, match="Somebody has deleted"):
        world.launch()
    assert world.service.events == ONE_POD


def test_a_kept_pod_takes_another_job_and_goes_at_its_limit():
    (world := World(steps=HOUR, hours=8, keep=True)).launch()
    world.go_on(3 * HOUR)
    world.steps *= 2
    world.launch(identity="longer")
    world.go_on(10 * HOUR)
    assert (world.saved, world.service.events) == (2 * HOUR, ONE_POD)
    assert 7.9 * HOUR < world.longest_pod <= 8 * HOUR


def random_world(seed):
    """And whether its run can finish."""
    rng = random.Random(seed)
    kind = rng.choice(["sound"] * 4 + ["too long", "hopeless"])
    hours = rng.uniform(0.4, 1.5) if kind == "too long" else 30
    world = World(2 * HOUR, hours, rng.choice([1, 1, 2, 3]), seed, wait_seconds=12 * HOUR)
    world.error_rate = rng.choice([0, 0.05, 0.2])
    world.install_seconds = rng.choice([1, 3, 25]) * MINUTE
    world.failures = {step: [1] for step in (1500, 3300, 5700) if rng.random() < 0.3}
    if kind == "hopeless":
        world.failures[rng.choice([10, 4000])] = [rng.choice([1, 2])] * 1000

    def fate():
        queued = [("WAITING_FOR_RESOURCES", rng.expovariate(1 / 600))]
        provisioning = [("PROVISIONING", rng.choice([3, 3, 10, 150]) * MINUTE)]
        return queued + provisioning + ([(NO_CAPACITY, 0)] if rng.random() < 0.3 else ACTIVE[-1:])

    world.service.fate = fate
    events = [world.preempt, world.maintain, world.kill_launcher] * 2 + [world.lose_a_worker]
    events += [lambda: world.outage("api", rng.uniform(1, 90) * MINUTE)]
    # Before any worker has answered, a long silence is taken for a mistake in the set-up.
    events += [lambda: world.outage("ssh", rng.uniform(1, 90 if world.is_training else 5) * MINUTE)]
    for event in rng.sample(events, rng.randrange(len(events))):
        world.at(rng.uniform(0, 4 * HOUR), event)
    return world, kind == "sound"


@pytest.mark.slow
def test_in_200_random_life_cycles_no_job_is_killed_no_limit_passed_and_no_run_lost(caplog):
    caplog.set_level(logging.ERROR)
    for seed in range(200):
        (world, can_finish), is_over = random_world(seed), False
        while not is_over:
            # Only a killed launcher is started again, and then not always soon.
            with contextlib.suppress(Killed):
                with contextlib.suppress(DistmetaError):
                    world.launch()
                is_over = True
            assert world.billed <= world.order.allowed_seconds, seed
            if not is_over:
                world.go_on(world.rng.choice([1, 20, 300]) * MINUTE)
                world.go_on(max(world.api_down_until, world.ssh_down_until) - world.now)
        assert (world.healthy_kills, world.service.state) == (0, "ABSENT"), seed
        assert world.longest_pod <= world.order.allowed_seconds, seed
        assert world.saved == world.steps or not can_finish, seed
