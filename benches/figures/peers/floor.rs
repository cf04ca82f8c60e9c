//! What a new service costs with no orchestrator: the program, and the commands to HAProxy's socket.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;

use kit::http::Connection;
use kit::{Running, Scratch, eventually, haproxy};

use crate::times::{Times, poll, timed};

const CONFIGURATION: &str = "global
  stats socket unix@admin.sock level admin
defaults plain
  mode http
  timeout connect 3s
  timeout client 60s
  timeout server 60s
frontend http from plain
  bind 127.0.0.1:8000
  http-request return status 404 unless { req.hdr(host),map_str(routes.map) -m found }
  use_backend %[req.hdr(host),map_str(routes.map)]
";

pub fn first_answers(program: &Path) -> Times {
    let scratch = Scratch::new(program);
    scratch.write("haproxy.cfg", CONFIGURATION);
    scratch.write("routes.map", "");
    let _haproxy = scratch.spawn(&["-f", "haproxy.cfg"]);
    let proxy = SocketAddr::from(([127, 0, 0, 1], 8000));
    let mut client = eventually("HAProxy listens", || Connection::open(proxy));
    let run = |port: u16| {
        let mut workload = Command::new(kit::workload());
        workload.env("HOST", "127.0.0.1").env("PORT", port.to_string());
        let commands = format!(
            "experimental-mode on; add backend b{port} from plain mode http; \
             add server b{port}/s 127.0.0.1:{port}; enable server b{port}/s; \
             publish backend b{port}; add map routes.map {port}.test b{port}"
        );
        let mut running = None;
        timed(|| {
            running = Some(Running::start(workload));
            poll(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
            haproxy::admin(&scratch.path(""), &commands);
            assert_eq!(
                client.request("GET", &format!("{port}.test"), "/", "").unwrap().status,
                200
            );
        })
    };
    (8001..8016).map(run).collect()
}
