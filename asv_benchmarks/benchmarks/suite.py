"""What asv tracks. A time is that of a whole run: an epoch, a whole training, or `workloads.CALLS` calls."""

import tempfile

from . import cases, workloads


class _Workload:
    """Times `self.prepare(*params)`, after one run that compiles it."""

    number = 1
    repeat = (3, 10, 2.0)
    warmup_time = 0

    def setup(self, *params):
        self.run = self.prepare(*params)
        self.run()

    def time_run(self, *params):
        self.run()


class _BulkWorkload(_Workload):
    param_names = ("case",)

    def setup_cache(self):
        # Fill the disk cache in another process, or the compiler's memory would be the peak.
        # asv runs an inherited setup_cache once, for all subclasses together.
        for suite in _BulkWorkload.__subclasses__():
            for case in suite.params[0]:
                suite.prepare(case)()

    def peakmem_run(self, case):
        self.run()


class _TracksLoss:
    def track_loss(self, *params):
        return float(self.run())

    track_loss.unit = "loss"


class Fit(_BulkWorkload, _TracksLoss):
    params = (list(cases.TRAINING),)
    prepare = staticmethod(workloads.fit)


class FitMany(_BulkWorkload, _TracksLoss):
    params = (list(cases.POPULATION),)
    prepare = staticmethod(workloads.fit_many)


class TimeToLoss(_BulkWorkload):
    params = (list(cases.OPTIMIZERS),)

    @staticmethod
    def prepare(case):
        return workloads.fit_to_loss(case, cases.OPTIMIZERS[case][0])


class Kalman(_BulkWorkload, _TracksLoss):
    params = (cases.KALMAN,)
    prepare = staticmethod(workloads.fit)


class AutomaticFit(_BulkWorkload, _TracksLoss):
    params = (cases.AUTOMATIC,)
    prepare = staticmethod(workloads.automatic_fit)


class Predict(_BulkWorkload):
    params = (list(cases.PREDICT),)
    prepare = staticmethod(workloads.predict)


class Step(_Workload):
    param_names = ("case and caller",)
    params = (list(cases.STEP),)

    def prepare(self, row):
        return workloads.step(*row)


class Jacobian(_Workload):
    param_names = ("case",)
    params = (list(cases.JACOBIAN),)
    prepare = staticmethod(workloads.jacobian)


class Online(_Workload, _TracksLoss):
    param_names = ("method and case", "caller")
    params = (list(cases.ONLINE), ["@njit", "Python"])

    def prepare(self, row, caller):
        method, case = row
        return workloads.ONLINE[method](case, caller)


class StartUp:
    def track_cold(self):
        with tempfile.TemporaryDirectory() as cache:
            return workloads.first_job_seconds(cache)

    def track_warm(self):
        with tempfile.TemporaryDirectory() as cache:
            workloads.first_job_seconds(cache)
            return min(workloads.first_job_seconds(cache) for _ in range(3))

    track_cold.unit = track_warm.unit = "seconds"

    def time_build_network_and_trainer(self):
        cases.SMALL_BATCHED.trainer()
