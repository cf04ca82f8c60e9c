//! Calls to a dev fleet's daemons, with any credential or none.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use kit::DevFleet;
use kit::http::{self, Connection, Response};
use rustls::{ClientConnection, StreamOwned};
use serde_json::Value;
use shared::base::digest::Digest;
use transport::pki::identity::{Credential, Identity};
use transport::pki::tls;

use crate::{node, run, text};

#[derive(Clone)]
pub enum Proof {
    Nothing,
    Token(String),
    Certificate(Credential),
}

impl Proof {
    pub fn admin(fleet: &DevFleet) -> Self {
        Self::in_folder(fleet, "fleet/coordinator")
    }

    pub fn in_folder(fleet: &DevFleet, dir: &str) -> Self {
        let file = |name: &str| fleet.path(dir).join(name);
        let credential = Credential::read(&file("ca.pem"), &file("admin.pem"), &file("admin.key"));
        Self::Certificate(credential.unwrap())
    }

    pub fn node(fleet: &DevFleet, name: &str) -> Self {
        let file = fleet.path(format!("fleet/{name}/membership.json"));
        let stored: Value = files::disk::load(&file).unwrap().unwrap();
        Self::Certificate(serde_json::from_value(stored["credential"].clone()).unwrap())
    }

    pub fn coordinator(fleet: &DevFleet) -> Self {
        let authority =
            transport::pki::ca::Authority::open_or_create(&fleet.path("fleet/coordinator"));
        Self::Certificate(authority.unwrap().issue(&Identity::Coordinator, None).unwrap())
    }

    pub fn token(fleet: &DevFleet, flags: &str) -> Self {
        Self::Token(run(fleet, &format!("token create {flags}")).ok().stdout.trim().into())
    }
}

pub struct Daemon {
    pub address: SocketAddr,
    pub identity: Identity,
    pub ca: Digest,
}

fn ca(fleet: &DevFleet) -> Digest {
    tls::fingerprint(&fs::read_to_string(fleet.path("fleet/coordinator/ca.pem")).unwrap()).unwrap()
}

impl Daemon {
    pub fn coordinator(fleet: &DevFleet) -> Self {
        let settings = fs::read_to_string(fleet.path("fleet/client.toml")).unwrap();
        let settings: toml::Table = settings.parse().unwrap();
        let address = settings["coordinator"].as_str().unwrap().parse().unwrap();
        Self { address, identity: Identity::Coordinator, ca: ca(fleet) }
    }

    pub fn agent(fleet: &DevFleet, name: &str) -> Self {
        let status = fleet.status();
        let node = node(&status, name);
        Self {
            address: text(&node["address"]).parse().unwrap(),
            identity: Identity::Node(text(&node["id"]).parse().unwrap()),
            ca: ca(fleet),
        }
    }

    /// Sends a request, such as `GET /healthz`. `headers` are whole lines.
    pub fn begin(
        &self,
        route: &str,
        proof: &Proof,
        headers: &str,
        body: &str,
    ) -> Option<Connection<StreamOwned<ClientConnection, TcpStream>>> {
        let (credential, headers) = match proof {
            Proof::Nothing => (None, headers.to_owned()),
            Proof::Token(token) => (None, format!("authorization: Bearer {token}\r\n{headers}")),
            Proof::Certificate(credential) => (Some(credential), headers.to_owned()),
        };
        let config = tls::client_config(self.ca, &self.identity, credential).unwrap();
        let client = ClientConnection::new(Arc::new(config), self.address.ip().into()).unwrap();
        let mut connection =
            Connection::over(StreamOwned::new(client, http::connect(self.address).unwrap()));
        let (method, path) = route.split_once(' ').unwrap();
        connection.send(method, &self.address.to_string(), path, &headers, body).ok()?;
        Some(connection)
    }

    /// `None` if the handshake fails.
    pub fn request(&self, route: &str, proof: &Proof, body: &str) -> Option<Response> {
        // The answer to HEAD announces a body that never comes, so only a close ends it.
        let mut connection = self.begin(route, proof, "connection: close\r\n", body)?;
        if !route.starts_with("HEAD") {
            return connection.receive().ok();
        }
        let mut head = String::new();
        std::io::BufRead::read_line(&mut connection.0, &mut head).ok()?;
        Some(Response { status: head.split(' ').nth(1)?.parse().ok()?, head, body: String::new() })
    }

    pub fn status(&self, route: &str, proof: &Proof, body: &str) -> Option<u16> {
        self.request(route, proof, body).map(|response| response.status)
    }

    #[track_caller]
    pub fn json(&self, route: &str, proof: &Proof, body: &str) -> Value {
        let response = self.request(route, proof, body).expect("an answer");
        serde_json::from_str(&response.body).unwrap_or_else(|_| panic!("{route}: {response:?}"))
    }
}

/// Each route of an OpenAPI document, such as `GET /v1/operations/{id}`, with its operation.
pub fn routes_in(document: &Value) -> Vec<(String, &Value)> {
    let paths = document["paths"].as_object().unwrap().iter();
    let operations = paths.flat_map(|(path, methods)| {
        let methods = methods.as_object().unwrap().iter();
        methods.map(move |(method, operation)| {
            (format!("{} {path}", method.to_uppercase()), operation)
        })
    });
    operations.collect()
}

/// With parameters that name things in a fleet that has the service `web` and the proxy `edge-1`.
pub fn filled_in(route: &str) -> String {
    let parts = [
        ("services/{name}", "services/web"),
        ("proxies/{name}", "proxies/edge-1"),
        ("nodes/{name}", "nodes/edge-1"),
        ("operations/{id}", "operations/1"),
        ("replicas/{id}", "replicas/000000000000"),
        ("{digest}", &"0".repeat(64)),
        ("/why", "/why?name=web"),
    ];
    let route = parts.iter().fold(route.to_owned(), |route, (from, to)| route.replace(from, to));
    route.replace(['{', '}'], "")
}
