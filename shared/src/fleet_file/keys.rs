//! Every key of a fleet file, with a container's taken from [`container`]. The reader refuses all
//! others, and the JSON Schema is made from these.

use serde_json::{Value as Json, json};

use super::shape::Shape::*;
use super::shape::{Key, Shape, WORDS};
use super::{container, host_mount, sandbox};

#[rustfmt::skip]
pub const ROOT: Shape = Keys(&[
    Key("project", Text, "The name space of this file's services, jobs and secrets."),
    Key("fleet", FLEET, "Settings of the whole fleet."),
    Key("proxy", PROXY, "Settings of the edge proxies."),
    Key("backup", Either(&[Flag, BACKUP]), "Backs up every volume and the coordinator's state; `false` ends that."),
    Key("group", Named(&GROUP), "Groups of nodes, by name."),
    Key("service", Named(&SERVICE), "Services, by name."),
    Key("job", Named(&JOB), "Commands that run to an end, by name. They share the services' names."),
]);

#[rustfmt::skip]
const FLEET: Shape = Keys(&[
    Key("lost_after", Duration, "The silence after which a node counts as lost."),
    Key("allow_from", OneOrList(&Text), "Addresses or networks, beside the nodes, that may reach replicas."),
    Key("removals", Keys(&[
        Key("total", Whole, "Nodes that may be on their way out at once."),
        Key("draining", Whole, "How many of those may have replicas to move."),
    ]), "Bounds on automatic removals, across all groups."),
]);

#[rustfmt::skip]
const BACKUP: Shape = Keys(&[
    Key("repository", Text, "A folder, or any other place that restic takes. The repositories are beneath it."),
    Key("password", Text, "The name of the secret that opens every repository."),
    Key("secrets", Either(&[OneOrList(&Text), Named(&Text)]), "Further variables for restic: a list of secrets, or VARIABLE = \"secret\"."),
    Key("schedule", Text, "When backups are due, as a cron pattern."),
    Key("timezone", Text, "The schedule's time zone."),
    Key("keep", Keys(&[
        Key("last", Whole, "The newest backups."),
        Key("hourly", Whole, "Hours whose last backup stays."),
        Key("daily", Whole, "Days whose last backup stays."),
        Key("weekly", Whole, "Weeks whose last backup stays."),
        Key("monthly", Whole, "Months whose last backup stays."),
    ]), "How many backups stay. The others are pruned."),
    Key("trial", Either(&[Duration, Flag]), "The time between trial restores; `false` is never."),
]);

/// Services and jobs share these, and those of a container.
#[rustfmt::skip]
const PROGRAM: &[Key] = &[
    Key("command", WORDS, "The program and its arguments. There is no shell."),
    Key("artifact", Text, "A file, folder or archive to ship, relative to this file."),
    Key("cpu", Amount, "CPUs to reserve for each replica, such as 0.25 or \"250m\"."),
    Key("memory", Amount, "Memory to reserve for each replica, such as \"128MiB\"."),
    Key("env", Named(&Scalar), "Environment variables."),
    Key("stop_grace", Duration, "The time between the stop signal and SIGKILL."),
    Key("stop_signal", Text, "What asks the program to stop. By default SIGTERM, or the image's own."),
    Key("limits", Keys(&[
        Key("cpu", Amount, "The most CPUs that a replica may use."),
        Key("memory", Amount, "The most memory that a replica may use."),
        Key("pids", Whole, "The most processes and threads that a replica may have."),
    ]), "Caps on each replica."),
    Key("placement", Keys(&[
        Key("labels", Named(&Scalar), "Labels that a node must have."),
        Key("nodes", OneOrList(&Text), "The only nodes that it may run on."),
        Key("spread", Text, "A label whose values the replicas are spread over."),
    ]), "Where replicas run."),
    Key("volumes", Named(&Either(&[Text, Keys(&[
        Key("at", Text, "Where the replica finds it."),
        Key("host_path", Text, "Existing data on the host, which is never purged."),
        Key("from", Text, "The service whose volume of this name it shares. The two stay on one node."),
        Key("read_only", Flag, "The container cannot write to it."),
        Key("from_image", Flag, "While it is empty, it is filled with what the image has at that path."),
    ])])), "Each slot's data, by name. A volume makes the service persistent."),
    host_mount::KEY,
    Key("uses", OneOrList(&Text), "Services that it calls. It reaches each by its name, or at NAME_HOST and NAME_PORT."),
    Key("env_file", OneOrList(&Text), "Files of NAME=value lines, relative to this file."),
    Key("secrets", Either(&[OneOrList(&Text), Named(&Text)]), "Secrets as variables: a list of names, or VARIABLE = \"secret\"."),
    Key("files", Named(&Either(&[Text, Keys(&[
        Key("secret", Text, "The secret that the file holds."),
        Key("from", Text, "A file or folder, relative to this file."),
        Key("writable", Flag, "Gives each container a copy that it may change, and that goes with the replica."),
    ])])), "Files or folders beside this one, or secrets, by where the replica finds them."),
];

#[rustfmt::skip]
const JOB: Shape = Merged(&[PROGRAM, container::KEYS, sandbox::KEYS, &[
    Key("schedule", Text, "When it is due, as a cron pattern. Without it, only `tidewall run` runs it."),
    Key("timezone", Text, "The schedule's time zone."),
    Key("overlap", Text, "If the last run is still going: \"skip\", \"wait\", \"replace\" or \"allow\"."),
    Key("timeout", Duration, "A run is stopped after this long."),
    Key("catch_up", Duration, "How late a run may still begin."),
    Key("keep", Whole, "How many results are kept."),
]]);

#[rustfmt::skip]
const SERVICE: Shape = Merged(&[PROGRAM, container::KEYS, sandbox::KEYS, &[
    Key("replicas", Either(&[Whole, Word("global"), Keys(&[
        Key("min", Whole, "The fewest."),
        Key("max", Whole, "The most."),
        Key("cpu", Amount, "The CPUs that each replica should be using."),
        Key("in_flight", Whole, "The requests that each replica should have at a time."),
        Key("up_after", Duration, "The time over which the load is averaged."),
        Key("down_after", Duration, "How long fewer must have been enough."),
    ])]), "How many to run; \"global\" is one on each node."),
    Key("port", Either(&[Flag, Whole]), "The number of its one port. `false` marks a worker that listens on nothing."),
    Key("ports", Named(&Either(&[Amount, Keys(&[
        Key("port", Whole, "Its number."),
        Key("protocol", Text, "\"http\", \"http2\", \"grpc\", \"tcp\" or \"udp\"."),
        Key("optional", Flag, "A replica is ready even if nothing listens there."),
        Key("published", Amount, "For UDP: its port, or address and port, on the node."),
    ])])), "Several ports, by name, such as 8080 or \"53/udp\". The first TCP port is the main one."),
    Key("aliases", OneOrList(&Text), "Further host names by which its project's services reach it."),
    Key("cluster", Flag, "Its slots reach each other as NAME-1, NAME-2 and so on, ready or not."),
    Key("persistent", Flag, "A slot never runs twice, and stays on its node."),
    Key("scratch", OneOrList(&Text), "Each VOLUME of the image whose data may be thrown away."),
    Key("separate_data", Flag, "Lets several slots, each with its own volumes, answer behind one address."),
    Key("standby", Either(&[Whole, Flag, Keys(&[
        Key("count", Whole, "How many copies each slot has."),
        Key("every", Duration, "The pause between one copy and the next."),
    ])]), "Warm copies of each slot's volumes on other nodes."),
    Key("backup", Either(&[Flag, Keys(&[
        Key("schedule", Text, "In place of the schedule of [backup]."),
        Key("timezone", Text, "The schedule's time zone."),
        Key("command", WORDS, "Runs in the replica. Its output is backed up in place of the volumes."),
    ])]), "How its volumes are backed up; `false` leaves them out."),
    Key("max_freeze", Duration, "The longest that a replica is held still for a backup or a standby copy."),
    Key("open_to", OneOrList(&Text), "Other projects whose services may use it."),
    Key("health", Either(&[Text, HEALTH]), "The path of an HTTP check, or a table."),
    Key("drain", Duration, "The longest wait for requests in flight."),
    Key("queue", Either(&[Duration, Flag]), "How long requests wait while it is about to have a replica again; `false` refuses them."),
    Key("restart_with", OneOrList(&Text), "Services in `uses` whose planned stop restarts this one, for a pool that does not check its connections."),
    Key("update", Keys(&[
        Key("surge", Whole, "Replicas that may run above the count."),
        Key("unavailable", Whole, "Replicas that may be missing from the count."),
        Key("deadline", Duration, "For each step, not for the whole roll-out."),
        Key("canary", Either(&[Amount, Keys(&[
            Key("traffic", Amount, "The canaries' share, such as \"10%\"."),
            Key("replicas", Whole, "How many canaries run."),
            Key("max_errors", Amount, "The share of failed requests above which it is rolled back."),
            Key("min_requests", Whole, "It is not judged on fewer."),
            Key("promote_after", Duration, "Without it, only `tidewall promote` goes on."),
        ])]), "Tries a new revision on a share of the traffic first."),
    ]), "The pace of planned changes."),
    Key("route", OneOrList(&Either(&[Text, ROUTE])), "Such as \"shop.example.com/api\" or \"*.example.com\"."),
    Key("external", OneOrList(&Either(&[Text, Keys(&[
        Key("address", Text, "An IP address and a port."),
        Key("weight", Whole, "Its share of requests."),
    ])])), "Servers that Tidewall routes to and does not run."),
    Key("weight", Whole, "Each replica's share of requests."),
    Key("balance", Text, "How a request's server is chosen."),
    Key("timeouts", Keys(&[
        Key("connect", Duration, "To connect to a replica."),
        Key("response", Duration, "For a replica's silence."),
        Key("tunnel", Duration, "For an idle WebSocket or TCP connection."),
    ]), "The proxies' timeouts for this service."),
    Key("retries", Whole, "How often a proxy tries again."),
    Key("backend_tls", Keys(&[
        Key("ca", Text, "A file of CA certificates to verify replicas with."),
        Key("name", Text, "The name that their certificates must have."),
        Key("verify", Flag, "`false` accepts any certificate."),
    ]), "TLS from the proxies to the replicas."),
    Key("snippet", Text, "Raw lines for the service's HAProxy backend."),
    Key("protocol", Text, "What it speaks: \"http\", \"http2\", \"grpc\" or \"tcp\"."),
    Key("sticky", Flag, "Ties each client to one replica, by a cookie."),
    Key("before_deploy", Either(&[WORDS, Keys(&[
        Key("command", WORDS, "The program and its arguments."),
        Key("timeout", Duration, "It is stopped after this long."),
        Key("each_slot", Flag, "With several slots that have volumes: whether it runs for each, or for the first."),
    ])]), "Runs once before a new revision's replicas start. Its failure stops the deploy."),
]]);

#[rustfmt::skip]
const HEALTH: Shape = Keys(&[
    Key("path", Text, "The path of an HTTP check."),
    Key("command", WORDS, "A program that exits with 0 while the replica is healthy."),
    Key("image", Flag, "Runs the image's own HEALTHCHECK, if it has one."),
    Key("host", Text, "The Host header. By default that of the first route."),
    Key("status", Amount, "What passes, such as 204 or \"200-399\"."),
    Key("interval", Duration, "The time between checks."),
    Key("timeout", Duration, "For one check."),
    Key("min_uptime", Duration, "How long a replica must have run to be ready."),
    Key("restart_after", Either(&[Duration, Flag]), "How long it may fail before it is restarted; `false` is never."),
]);

#[rustfmt::skip]
const ROUTE: Shape = Keys(&[
    Key("host", Text, "A host name; `*` matches one label."),
    Key("path", Text, "A prefix. The longest wins."),
    Key("strip", Flag, "Removes the prefix from the request."),
    Key("tls", Flag, "Serves it over HTTPS."),
    Key("redirect", Flag, "With `tls`: `false` serves plain HTTP too."),
    Key("tcp", Amount, "A whole port of the edges, in place of a host."),
    Key("port", Text, "The name of one of the service's `ports`. By default the main one."),
]);

#[rustfmt::skip]
const PROXY: Shape = Keys(&[
    Key("http", Amount, "Where plain HTTP is served, such as \":80\"."),
    Key("https", Amount, "Where HTTPS is served, such as \":443\"."),
    Key("certificates", OneOrList(&Either(&[Text, Keys(&[
        Key("certificate", Text, "The chain's file."),
        Key("key", Text, "The key's file."),
    ])])), "PEM files, each with a chain and its key."),
    Key("trusted_proxies", OneOrList(&Text), "Addresses or networks whose forwarding headers are believed."),
    Key("proxy_protocol", Flag, "Connections from `trusted_proxies` begin with a PROXY header."),
    Key("redirect_port", Whole, "The port that redirects to HTTPS name, if it is not that of `https`."),
    Key("ipv6", Flag, "`false` makes listeners such as \":80\" take IPv4 clients only."),
    Key("timeouts", Keys(&[
        Key("client", Duration, "For a client's silence."),
        Key("request", Duration, "For a request's headers."),
        Key("keep_alive", Duration, "For an idle connection."),
    ]), "Timeouts towards clients."),
    Key("snippets", Keys(&[
        Key("global", Text, "Lines for `global`."),
        Key("defaults", Text, "Lines for `defaults`."),
        Key("frontend", Text, "Lines for the HTTP frontend."),
    ]), "Raw HAProxy configuration."),
    Key("maps", Named(&Either(&[Text, Keys(&[
        Key("file", Text, "The map's file."),
        Key("entries", Named(&Scalar), "Its entries, in place of a file."),
        Key("ordered", Flag, "`false` if the order of entries does not matter."),
    ])])), "HAProxy maps for snippets, by name."),
    Key("ready_path", Text, "A path that tells a load balancer whether the edge is in service."),
    Key("before_drain", WORDS, "A program to run before an edge leaves service."),
    Key("after_return", WORDS, "A program to run once it is back."),
    Key("drain", Keys(&[
        Key("quiet", Duration, "How long it must have had no traffic."),
        Key("deadline", Duration, "The longest wait for that."),
    ]), "How an edge is drained."),
    Key("acme", Keys(&[
        Key("email", Text, "Where the CA may write to."),
        Key("directory", Text, "The CA's ACME directory. By default that of Let's Encrypt."),
        Key("ca", Text, "A file of CA certificates to verify a private directory with."),
        Key("renew_before", Duration, "How long before expiry. By default a third of the certificate's life."),
    ]), "Gets and renews a certificate for each `tls` route that no file covers."),
]);

const WINDOW: Key = Key("window", Text, "When it may happen, as a cron pattern.");
const TIMEZONE: Key = Key("timezone", Text, "The window's time zone.");
const RECOMMEND: Key = Key("recommend", Flag, "Only says what it would do.");

#[rustfmt::skip]
const GROUP: Shape = Keys(&[
    Key("min", Whole, "The fewest nodes."),
    Key("max", Whole, "The most nodes."),
    Key("removals", Whole, "Nodes that may be on their way out at once."),
    Key("deadline", Duration, "For each step of a node's launch or removal."),
    Key("back_off", Duration, "The wait after a failure."),
    Key("scale_down", Keys(&[
        Key("below", Amount, "The reserved share at or below which a node may go, such as 0.5 or \"50%\"."),
        Key("after", Duration, "How long it must have been so."),
        Key("lost_after", Either(&[Duration, Flag]), "When a lost node is removed; `false` is never."),
        Key("headroom", Amount, "The share of the group to keep free."),
        Key("cool_down", Duration, "The wait after the group has grown."),
        Key("discount_global", Flag, "Leaves global services out of a node's reserved share."),
        RECOMMEND,
    ]), "Without this, the group never shrinks by itself."),
    Key("recycle", Keys(&[
        Key("older_than", Duration, "The age at which a node is replaced."),
        Key("jitter", Duration, "Up to this is added to that age."),
        Key("outdated", Flag, "Replaces nodes that the provider calls outdated."),
        Key("surge", Amount, "Nodes that may be added first: a count or a percentage."),
        Key("unavailable", Amount, "Nodes that may be missing: a count or a percentage."),
        WINDOW,
        TIMEZONE,
        Key("grace", Duration, "How long after joining a node is neither counted nor recycled."),
        RECOMMEND,
    ]), "Replacing nodes with new ones."),
    Key("reboot", Keys(&[
        Key("command", WORDS, "A program to run on the drained host first."),
        Key("when_required", Flag, "Reboots hosts that ask for it."),
        Key("stop_persistent", Flag, "Lets a reboot stop persistent replicas."),
        WINDOW,
        TIMEZONE,
    ]), "Rebooting hosts in turn."),
    Key("provider", Refused("a group's provider belongs in the coordinator's settings, as [groups.NAME]"), ""),
]);

/// In draft 7, which editors' TOML support understands. It knows keys and types, not ranges or
/// which keys go together.
pub fn json_schema() -> Json {
    let mut schema = ROOT.schema();
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!("Tidewall fleet file");
    schema
}
