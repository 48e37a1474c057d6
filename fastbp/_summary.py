"""The table that `print(network)` shows."""

from typing import Any


def summary(network: Any) -> str:
    layers, model = network.layers, network._model
    counts = [0] * len(layers)
    for name, (_, span) in network._plan.arrays.items():
        counts[int(name.partition(".")[0])] += span.stop - span.start
    rows = [("", "layer", "outputs", "parameters")]
    rows += [(str(i), str(layer), str(layer.units), f"{counts[i]:,}") for i, layer in enumerate(layers)]
    rows.append(("", "total", "", f"{network.parameter_count:,}"))
    a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
    facts = [f"{network.inputs} inputs", network.dtype.name]
    facts += [f"state of {network.state_size}", f"readout {network.readout}"] if network.state_size else []
    facts += ["scaled"] if model.input_units.active or model.output_units.active else []
    lines = (f"{index:>{a}}  {layer:<{b}}  {units:>{c}}  {count:>{d}}" for index, layer, units, count in rows)
    return "\n".join([f"Network: {', '.join(facts)}", *lines])
