// Reads a plan as steps: one for each replica that starts, moves, is replaced, stops or is held.
// It goes by actions and moves alone, so it also reads modes that it has never heard of.

/** Each has `kind`, `service`, `slot`, and nodes `from` and `to`, which are null for nowhere. */
export function stepsOf(plan) {
  const steps = plan.moves.map(({ service, slot, from, to }) =>
    to
      ? { kind: "move", service, slot, from, to }
      : { kind: "held", service, slot, from, to: from },
  );
  const moved = new Set(
    steps.filter(({ kind }) => kind === "move").map((step) => `${step.service}/${step.slot}`),
  );
  for (const { target: service, actions = [] } of plan.changes) {
    for (const { kind, slot, node = null } of actions) {
      if (moved.has(`${service}/${slot}`)) continue;
      steps.push({
        kind,
        service,
        slot,
        from: kind === "start" ? null : node,
        to: kind === "stop" ? null : node,
      });
    }
  }
  for (const { service, slot, node } of plan.impacts ?? []) {
    steps.push({ kind: "stay", service, slot, from: node, to: node });
  }
  return steps;
}

const KINDS = new Map([
  ["start", { tone: "good", label: "to start" }],
  ["move", { tone: "busy", label: "to move" }],
  ["replace", { tone: "accent", label: "to replace" }],
  ["stop", { tone: "bad", label: "to stop" }],
  ["held", { tone: "warn", label: "held" }],
  ["stay", { tone: "plain", label: "to stay" }],
]);

export const kindOf = (kind) =>
  KINDS.get(kind) ?? { tone: "plain", label: String(kind).replaceAll("_", " ") };
