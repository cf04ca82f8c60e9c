//! The HTTPS server of both daemons. Every request passes one access rule before any route sees it.

use std::any::Any;
use std::fmt;
use std::net::TcpListener;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_tls::accept::rustls_0_23::TlsStream;
use actix_web::body::BoxBody;
use actix_web::dev::{Extensions, Server, ServerHandle, ServiceRequest};
use actix_web::error::JsonPayloadError;
use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::middleware::{Next, from_fn};
use actix_web::rt::net::TcpStream;
use actix_web::web::{self, Data, JsonConfig, PathConfig, QueryConfig};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, ResponseError, guard};
use shared::base::units::Size;
use shared::wire::{Problem, ProblemCode};
use tokio::signal::unix::{SignalKind, signal};

use super::handlers::{Api, Handled};
use super::limits::{self, RateKey, RateLimit};
use super::metrics::RequestCounts;
use crate::pki::certificate::Certified;
use crate::pki::identity::Identity;
use crate::routes::{Audience, BODY_TIME};

const KEEP_ALIVE: Duration = Duration::from_secs(90);
const SHUTDOWN_SECONDS: u64 = 1;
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

fn json_limit(limit: Size) -> JsonConfig {
    let config = JsonConfig::default().limit(limit.0 as usize).content_type_required(false);
    config.error_handler(move |error, _| match error {
        JsonPayloadError::Overflow { .. } | JsonPayloadError::OverflowKnownLength { .. } => {
            Refusal(limits::too_large(limit)).into()
        }
        error => refuse(ProblemCode::BadRequest, error),
    })
}

fn remember_identity(connection: &dyn Any, data: &mut Extensions) {
    let tls = connection.downcast_ref::<TlsStream<TcpStream>>();
    let leaf = tls.and_then(|tls| tls.get_ref().1.peer_certificates()?.first());
    if let Some(certified) = leaf.and_then(|leaf| Certified::of_der(leaf)) {
        data.insert(certified.identity.clone());
        data.insert(certified);
    }
}

fn over_rate(request: &ServiceRequest, is_proven: bool, rate: &RateLimit) -> Option<HttpResponse> {
    let (problem, wait) = rate.charge(RateKey::of(request, is_proven)?, Instant::now()).err()?;
    let mut response = HttpResponse::from_error(Refusal(problem));
    response.headers_mut().insert(RETRY_AFTER, (wait.as_secs() + 1).into());
    Some(response)
}

/// Says whether a request is from one of an audience, before any of its body is read.
pub type Admit<S, A> = fn(&HttpRequest, A, &S) -> Result<(), Problem>;

/// Handlers get `shared` as `Data<S>`, and also `Data<RequestCounts>`.
pub fn serve<S: Clone + Send + 'static, A: Audience>(
    listener: TcpListener,
    tls: rustls::ServerConfig,
    api: fn() -> Api<A>,
    admit: Admit<S, A>,
    shared: S,
    request_rate: NonZeroU32,
) -> std::io::Result<Server> {
    let rate = Arc::new(RateLimit::new(request_rate, Instant::now()));
    let counts = Data::new(RequestCounts::default());
    let app = move || {
        let shared = Data::new(shared.clone());
        let mut app = App::new()
            .app_data(shared.clone())
            .app_data(counts.clone())
            .app_data(
                PathConfig::default()
                    .error_handler(|error, _| refuse(ProblemCode::BadRequest, error)),
            )
            .app_data(
                QueryConfig::default()
                    .error_handler(|error, _| refuse(ProblemCode::BadRequest, error)),
            );
        let guarded = |handler: actix_web::Route, line: &'static str, audience: A, limit| {
            let (shared, rate, counts) = (shared.clone(), rate.clone(), counts.clone());
            handler.wrap(from_fn(move |mut request: ServiceRequest, next: Next<BoxBody>| {
                let admitted = admit(request.request(), audience, &shared);
                let is_proven = admitted.is_ok() && !audience.proofs().is_empty();
                let refusal = over_rate(&request, is_proven, &rate).or_else(|| {
                    let checked = admitted.and_then(|()| limits::bound_body(&mut request, limit));
                    checked.err().map(|problem| HttpResponse::from_error(Refusal(problem)))
                });
                let counts = counts.clone();
                async move {
                    let response = match refusal {
                        Some(refusal) => request.into_response(refusal),
                        None => next.call(request).await?,
                    };
                    counts.count(line, response.status().as_u16());
                    Ok(response)
                }
            }))
        };
        for Handled { route, handler } in api().routes {
            // actix and reqwest each have their own type of method.
            let resource = web::resource(route.path)
                .guard(guard::Method(route.method.as_str().parse().expect("it is a method")))
                .app_data(json_limit(route.body_limit));
            app = app.service(resource.route(guarded(
                handler,
                route.line,
                route.audience,
                (route.body_limit, route.body_time),
            )));
        }
        let unknown = web::to(async || {
            HttpResponse::from_error(refuse(ProblemCode::NotFound, "no such route"))
        });
        app.default_service(guarded(
            unknown,
            "unknown",
            A::OF_UNKNOWN_ROUTES,
            (Size(u64::MAX), BODY_TIME),
        ))
    };
    // `on_connect` has no effect after `listen`.
    let server = HttpServer::new(app)
        .on_connect(remember_identity)
        .workers(1)
        .max_connections(MAX_CONNECTIONS)
        .keep_alive(KEEP_ALIVE)
        .tcp_nodelay(true)
        .shutdown_timeout(SHUTDOWN_SECONDS)
        .disable_signals();
    Ok(server.listen_rustls_0_23(listener, tls)?.run())
}

/// A server whose listener may later pass to another.
pub struct Running {
    handle: ServerHandle,
    task: tokio::task::JoinHandle<std::io::Result<()>>,
}

impl Running {
    pub fn start(server: Server) -> Self {
        Self { handle: server.handle(), task: tokio::spawn(server) }
    }

    pub async fn failure(&mut self) -> anyhow::Error {
        match (&mut self.task).await {
            Ok(Ok(())) => anyhow::anyhow!("the server has stopped"),
            Ok(Err(error)) => error.into(),
            Err(error) => error.into(),
        }
    }

    /// The requests that are under way get a moment to finish, which this does not wait for.
    pub async fn stop_accepting(self) {
        self.handle.pause().await;
        drop(self.handle.stop(true));
    }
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
