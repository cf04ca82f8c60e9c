// Pairs of fleet files to start from.

const SHOP = `project = "shop"

[proxy]
http = ":80"

[service.web]
command = ["shop-web", "--port", "\${PORT}"]
replicas = 2
env = { VERSION = "1" }
health = "/healthz"
route = "shop.example.com"
`;

const API = `
[service.api]
command = ["shop-api"]
health = "/healthz"
route = "shop.example.com/api"
`;

const CHANGES = {
  "Add a service": SHOP + API,
  "Deploy a new version": SHOP.replace('VERSION = "1"', 'VERSION = "2"'),
  "Scale up": SHOP.replace("replicas = 2", "replicas = 4"),
  "Add a route": SHOP.replace('"shop.example.com"', '["shop.example.com", "www.example.com"]'),
  "Move the listener": SHOP.replace('":80"', '":8080"'),
};

export const EXAMPLES = new Map(
  Object.entries(CHANGES).map(([name, text]) => [name, { old: SHOP, new: text }]),
);
