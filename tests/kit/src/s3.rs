//! A real S3 server: SeaweedFS, with its data in a folder of its own.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use serde_json::json;

use crate::environment::{repository, skip};
use crate::ports::Ports;
use crate::run::{Running, Scratch};
use crate::wait::eventually;

pub struct S3 {
    // First, so that it ends before its folder goes.
    process: Running,
    _scratch: Scratch,
    _ports: Ports,
    address: SocketAddr,
}

impl S3 {
    pub const KEY_ID: &str = "tester";
    pub const SECRET_KEY: &str = "only-for-a-test";

    pub fn start(ip: Ipv4Addr) -> Option<Self> {
        let program = repository().join("target/seaweedfs/bin/weed");
        if !program.exists() {
            skip("SeaweedFS, which `make test` installs");
            return None;
        }
        let (scratch, ports) = (Scratch::new(program), Ports::claim());
        let key = json!({ "accessKey": Self::KEY_ID, "secretKey": Self::SECRET_KEY });
        let user = json!({ "name": "tester", "credentials": [key], "actions": ["Admin"] });
        scratch.write("s3.json", json!({ "identities": [user] }).to_string());
        let line = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -filer -s3 -s3.config=s3.json \
            -s3.port.iceberg=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock -volume.max=64 \
            -volume.preStopSeconds=0 -master.volumeSizeLimitMB=64 -master.telemetry=false";
        let mut command = scratch.command(&line.split(' ').collect::<Vec<_>>());
        for (part, port) in
            ["s3", "master", "volume", "filer"].iter().zip((ports.first..).step_by(2))
        {
            command
                .args([format!("-{part}.port={port}"), format!("-{part}.port.grpc={}", port + 1)]);
        }
        command.arg(format!("-s3.ip.bind={ip}"));
        let (process, address) = (Running::start(command), SocketAddr::from((ip, ports.first)));
        eventually("SeaweedFS listens", || {
            TcpStream::connect(address).map_err(|_| process.so_far())
        });
        Some(Self { process, _scratch: scratch, _ports: ports, address })
    }

    /// As restic names it.
    pub fn bucket(&self, name: &str) -> String {
        format!("s3:http://{}/{name}", self.address)
    }
}

impl Drop for S3 {
    /// It takes many seconds over a clean shutdown.
    fn drop(&mut self) {
        crate::signal(self.process.pid(), crate::Signal::SIGKILL);
    }
}
