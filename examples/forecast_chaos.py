"""An LSTM sees one coordinate of the Lorenz system, learns its next value, and then runs free."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import odeint

import fastbp as fb

DT, HORIZON = 0.05, 200


def lorenz(point, t):
    x, y, z = point
    return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z


series = odeint(lorenz, [1, 1, 20], DT * np.arange(10_000 + HORIZON))[:, :1]
past, future = series[:-HORIZON], series[-HORIZON:]

net = fb.Network(1, [fb.LSTM(32), fb.Dense(1)], seed=0).standardize(past, past)
trainer = fb.Trainer(net, batch_size=8, bptt=fb.Windows(40), washout=10, clip=1.0, seed=0)
for rate in (1e-2, 2e-3, 3e-4):
    trainer.learning_rate = rate
    trainer.fit(past[:-1], past[1:], epochs=40)

# Read the past into the state, then feed each forecast back in as the next input.
state = net.initial_state()
forecast = [net.predict(past, state=state)[-1]]
while len(forecast) < HORIZON:
    forecast.append(net.step(forecast[-1], state=state))

one_step_error = net.predict(series[:-1])[-HORIZON:] - future
on_track = np.logical_and.accumulate(np.abs(forecast - future) < 0.5 * past.std()).sum()
print(f"one-step RMSE: {np.sqrt(np.mean(one_step_error**2)):.3f}, on a deviation of {past.std():.1f}")
print(f"the free run stays on track for {on_track} steps")

time = DT * np.arange(1, HORIZON + 1)
plt.figure(figsize=(9, 3.5), layout="constrained")
plt.plot(time, future, label="Lorenz system")
plt.plot(time, forecast, "--", label="LSTM, running free")
plt.xlabel("time since the last observation")
plt.legend()
plt.savefig("forecast_chaos.png")
