//! `tidewall dashboard`: a relay on loopback for a browser, which has no client certificate and does
//! not know the fleet's CA. Requests that bring this run's key go on with the CLI's own credential.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::sync::Mutex;

use actix_web::http::StatusCode;
use actix_web::http::header::AUTHORIZATION;
use actix_web::web::{self, Bytes, Data, Path, Payload};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer};
use clap::Args;
use reqwest::Method;
use serde_json::json;
use shared::api::access::SignedIn;
use shared::api::plan::MAX_PLAN_SIZE;
use shared::base::digest::Digest;
use shared::base::text::printable;
use shared::wire::{Problem, ProblemCode};
use transport::http::server::{Answer, termination};
use transport::routes::coordinator::{GetDashboardFile, GetDashboardPage, WhoAmI};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

#[derive(Args)]
pub struct DashboardFlags {
    /// The port on 127.0.0.1, such as one that SSH forwards [default: any that is free]
    #[arg(long)]
    port: Option<u16>,
    /// Only print the link
    #[arg(long)]
    no_open: bool,
}

struct Relay {
    connection: Connection,
    key: String,
    /// Gives the key once. Other users can see a browser's command line, so the key is not put there.
    ticket: Mutex<Option<Digest>>,
}

fn secret() -> String {
    Digest::of(files::random::random_bytes::<32>()).hex()
}

impl Relay {
    async fn pass_on(&self, method: Method, path: &str, body: Bytes) -> Answer<HttpResponse> {
        self.connection.keep_current().await;
        let client = &self.connection.client;
        let answer = client.send(client.request(method, path).body(body)).await?;
        let status = StatusCode::from_u16(answer.status().as_u16());
        let mut response = HttpResponse::build(status.unwrap_or(StatusCode::BAD_GATEWAY));
        for (name, value) in answer.headers() {
            if !matches!(name.as_str(), "connection" | "content-length" | "transfer-encoding") {
                response.append_header((name.as_str(), value.as_bytes()));
            }
        }
        let body = answer.bytes().await.map_err(|error| {
            Problem::new(ProblemCode::Unavailable, transport::client::root_cause(&error))
        })?;
        Ok(response.body(body))
    }
}

async fn page(relay: Data<Relay>) -> Answer<HttpResponse> {
    relay.pass_on(Method::GET, GetDashboardPage::request().path(), Bytes::new()).await
}

async fn file(relay: Data<Relay>, name: Path<String>) -> Answer<HttpResponse> {
    relay.pass_on(Method::GET, GetDashboardFile::request(&name).path(), Bytes::new()).await
}

async fn redeem(relay: Data<Relay>, ticket: Path<String>) -> HttpResponse {
    let given = Digest::of(ticket.as_str());
    let unused = relay.ticket.lock().ok().and_then(|mut own| own.take_if(|own| *own == given));
    let location = unused.map_or("/".into(), |_| format!("/#key={}", relay.key));
    HttpResponse::SeeOther().insert_header(("location", location)).finish()
}

async fn api(relay: Data<Relay>, request: HttpRequest, body: Payload) -> Answer<HttpResponse> {
    // Digests are compared, so that the time taken says nothing of the key.
    let given = request.headers().get(AUTHORIZATION).map(Digest::of);
    if given != Some(Digest::of(format!("Bearer {}", relay.key))) {
        let detail = "at this address, sign in with the link that `tidewall dashboard` printed";
        return Err(Problem::new(ProblemCode::Unauthenticated, detail).into());
    }
    let too_large = |_| {
        let detail = format_args!("the request is over the limit of {MAX_PLAN_SIZE}");
        Problem::new(ProblemCode::TooLarge, detail)
    };
    let body = body.to_bytes_limited(MAX_PLAN_SIZE.0 as usize).await.map_err(too_large)?;
    let body = body.map_err(|error| Problem::new(ProblemCode::BadRequest, error))?;
    let method = if request.method() == "POST" { Method::POST } else { Method::GET };
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    relay.pass_on(method, path, body).await
}

/// If no browser starts, the printed link is still there.
fn open_browser(url: &str) {
    if ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some()) {
        let mut command = tokio::process::Command::new("xdg-open");
        command.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // In a group of its own, the browser outlives Ctrl-C.
        let _ = command.process_group(0).spawn();
    }
}

pub async fn run(
    connection: Connection,
    flags: DashboardFlags,
    output: Output,
) -> Result<(), Failure> {
    let terminated = termination().map_err(anyhow::Error::from)?;
    let SignedIn { name, role } = connection.execute(WhoAmI::request()).await?;
    let wanted = SocketAddr::from((Ipv4Addr::LOCALHOST, flags.port.unwrap_or(0)));
    let listener = transport::http::address::listen(wanted)?;
    let address = listener.local_addr().map_err(anyhow::Error::from)?;
    let (key, ticket) = (secret(), secret());
    let url = format!("http://{address}/#key={key}");
    let relay = Data::new(Relay { connection, key, ticket: Mutex::new(Some(Digest::of(&ticket))) });
    let app = move || {
        App::new()
            .app_data(relay.clone())
            .route("/", web::get().to(page))
            // These need no key, so a name must have no way to lead to another route.
            .route(r"/ui/{name:[a-z]+\.[a-z]+}", web::get().to(file))
            .route("/open/{ticket}", web::get().to(redeem))
            .service(web::resource("/v1/{path:.*}").get(api).post(api))
    };
    let server = HttpServer::new(app).workers(1).disable_signals().listen(listener);
    let server = server.map_err(anyhow::Error::from)?.run();
    output.say(format_args!(
        "The dashboard is at {url}\nWhoever has that link acts as {} ({role}), until Ctrl-C.",
        printable(&name)
    ));
    output.document(&json!({ "url": url }));
    if !flags.no_open && output == Output::Text {
        open_browser(&format!("http://{address}/open/{ticket}"));
    }
    tokio::select! {
        ended = server => ended.map_err(anyhow::Error::from)?,
        () = terminated => {}
    }
    Ok(())
}
