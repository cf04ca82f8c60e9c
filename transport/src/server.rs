//! The HTTPS server of both daemons. Every request passes one access rule before any route sees it.

use std::any::Any;
use std::fmt;
use std::net::TcpListener;
use std::time::Duration;

use actix_tls::accept::rustls_0_23::TlsStream;
use actix_web::dev::{Extensions, Server, Service};
use actix_web::error::JsonPayloadError;
use actix_web::http::StatusCode;
use actix_web::rt::net::TcpStream;
use actix_web::web::{self, JsonConfig, PathConfig, QueryConfig, ServiceConfig};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, ResponseError};
use futures_util::future::{Either, ready};
use shared::units::Size;
use shared::wire::{Problem, ProblemCode};
use tokio::signal::unix::{SignalKind, signal};

use crate::identity::Identity;

const KEEP_ALIVE: Duration = Duration::from_secs(90);
const MAX_CONNECTIONS: usize = 4096;

/// The answer to a caller who may not make the request.
pub fn denial(caller: Option<&Identity>) -> Problem {
    match caller {
        Some(caller) => {
            Problem::new(ProblemCode::Forbidden, format_args!("{caller} may not do this"))
        }
        None => Problem::new(ProblemCode::Unauthenticated, "a credential is required"),
    }
}

/// A [`Problem`] on its way out.
#[derive(Debug)]
pub struct Refusal(Problem);

pub type Answer<T> = Result<T, Refusal>;

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ResponseError for Refusal {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.0.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        HttpResponse::build(self.status_code())
            .content_type("application/problem+json")
            .json(&self.0)
    }
}

fn refuse(code: ProblemCode, detail: impl fmt::Display) -> actix_web::Error {
    Refusal(Problem::new(code, detail)).into()
}

pub fn json_limit(limit: Size) -> JsonConfig {
    let config = JsonConfig::default().limit(limit.0 as usize).content_type_required(false);
    config.error_handler(move |error, _| match error {
        JsonPayloadError::Overflow { .. } | JsonPayloadError::OverflowKnownLength { .. } => {
            refuse(ProblemCode::TooLarge, format_args!("the request is over the limit of {limit}"))
        }
        error => refuse(ProblemCode::BadRequest, error),
    })
}

fn remember_identity(connection: &dyn Any, data: &mut Extensions) {
    let tls = connection.downcast_ref::<TlsStream<TcpStream>>();
    let leaf = tls.and_then(|tls| tls.get_ref().1.peer_certificates()?.first());
    if let Some(identity) = leaf.and_then(|leaf| Identity::of_certificate(leaf)) {
        data.insert(identity);
    }
}

pub fn serve(
    listener: TcpListener,
    tls: rustls::ServerConfig,
    admit: impl Fn(&HttpRequest) -> Result<(), Problem> + Clone + Send + 'static,
    routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static,
) -> std::io::Result<Server> {
    let app = move || {
        let admit = admit.clone();
        App::new()
            .app_data(json_limit(shared::plan::MAX_PLAN_SIZE))
            .app_data(
                PathConfig::default()
                    .error_handler(|error, _| refuse(ProblemCode::BadRequest, error)),
            )
            .app_data(
                QueryConfig::default()
                    .error_handler(|error, _| refuse(ProblemCode::BadRequest, error)),
            )
            .wrap_fn(move |request, routes| match admit(request.request()) {
                Ok(()) => Either::Left(routes.call(request)),
                Err(problem) => Either::Right(ready(Ok(request.error_response(Refusal(problem))))),
            })
            .configure(routes.clone())
            .default_service(web::to(async || {
                HttpResponse::from_error(refuse(ProblemCode::NotFound, "no such route"))
            }))
    };
    // `on_connect` has no effect after `listen`.
    let server = HttpServer::new(app)
        .on_connect(remember_identity)
        .workers(1)
        .max_connections(MAX_CONNECTIONS)
        .keep_alive(KEEP_ALIVE)
        .tcp_nodelay(true)
        .disable_signals();
    Ok(server.listen_rustls_0_23(listener, tls)?.run())
}

/// Resolves on SIGTERM or SIGINT. They are caught from the call on, not from the first poll.
pub fn termination() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
