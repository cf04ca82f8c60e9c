// Run in the dashboard by its tests. From then on the page is told of a generated fleet, which is
// the real one's first worker, replica and proxy many times over. Every name ends in `suffix`.

window.pretend = (nodeCount, suffix) => {
  const SERVICES = "api auth billing cart catalog checkout images mailer search web".split(" ");
  const STATES = { 17: "lost", 58: "draining", 131: "cordoned", 240: "joining" };
  const nodeName = (index) => `node-${index + 1}${suffix}`;

  function enlarge(status) {
    const worker = status.nodes.find((node) => node.roles.includes("worker"));
    const [service] = status.services;
    const services = SERVICES.map((name) => ({
      ...service,
      unique_name: name + suffix,
      project: `shop${suffix}`,
      routes: [`${name}.example.com${suffix}`],
      replicas: [],
      wanted: 0,
    }));
    const nodes = Array.from({ length: nodeCount }, (_, index) => {
      const count = STATES[index] === "joining" ? 0 : 4 + ((index * index * 7 + index) % 11);
      for (let place = 0; place < count; place++) {
        const own = services[(index * 3 + place * place) % services.length];
        const state = index === 90 && place === 0 ? "failed" : "serving";
        const identity = { id: `${index}-${place}`, slot: ++own.wanted, node: nodeName(index) };
        const trouble = state === "failed" && { reason: `exited${suffix}`, output: [suffix] };
        own.replicas.push({ ...service.replicas[0], ...identity, state, ...trouble });
      }
      const { millicpu, memory } = worker.capacity;
      return {
        ...worker,
        id: String(index),
        name: nodeName(index),
        state: STATES[index] ?? "ready",
        group: (index % 5 === 0 ? "batch" : "general") + suffix,
        labels: [`zone=${"abc"[index % 3]}${suffix}`],
        reserved: { millicpu: (millicpu * count) / 16, memory: (memory * count) / 20 },
        utilisation: count / 16,
        problem: STATES[index] === "lost" ? `no answer${suffix}` : null,
      };
    });
    const proxies = [1, 2, 3].map((n) => ({ ...status.proxies[0], name: `edge-${n}${suffix}` }));
    const certificates = [
      {
        hosts: [`example.com${suffix}`],
        source: "acme",
        state: "valid",
        expires_at: "2030-01-02T00:00:00Z",
      },
    ];
    const warnings = [`${nodeName(17)} is lost`];
    return { ...status, converged: false, nodes, services, proxies, certificates, warnings };
  }

  // Of a mode, and with an action, that the page cannot know.
  function invent(plan) {
    const service = `web${suffix}`;
    const moves = Array.from({ length: nodeCount }, (_, index) => ({
      service,
      slot: index + 1,
      from: nodeName((index * index) % 7),
      to: nodeName(20 + ((index * index) % 90)),
    }));
    const actions = [{ kind: `hatch${suffix}`, slot: nodeCount + 1, node: nodeName(0) }];
    const changes = [{ target: service, kind: `renew${suffix}`, edits: [], actions }];
    return {
      ...plan,
      mode: `reshuffle${suffix}`,
      targets: [service],
      moves,
      changes,
      omens: [`rain${suffix}`],
    };
  }

  const real = window.fetch;
  window.fetch = async (path, options) => {
    const response = await real(path, options);
    const change = { "./v1/status": enlarge, "./v1/plans": invent }[path];
    return change ? Response.json(change(await response.json())) : response;
  };
};
