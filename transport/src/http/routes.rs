//! A daemon's table of routes. It is served, guarded and documented from the same entries, and an
//! entry's types are those in its handler's signature.

use std::time::Duration;

use actix_web::http::Method;
use actix_web::web::{self, Data, Json, Path, Payload, Query, ReqData};
use actix_web::{FromRequest, Handler, HttpRequest, HttpResponse, Responder};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use shared::base::units::Size;

use super::server::Answer;

/// The limit on a JSON body, unless its route sets another.
pub const SMALL_BODY: Size = Size(16 << 10);

/// Who may call a route.
pub trait Audience: Copy + 'static {
    /// Those who are told that a route does not exist. Others are refused as usual.
    const OF_UNKNOWN_ROUTES: Self;

    fn description(self) -> &'static str;

    /// Any one will do. With none, the request needs no credential but what its body holds.
    fn proofs(self) -> &'static [Proof];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    Certificate,
    Token,
}

pub struct Api<A> {
    pub title: &'static str,
    /// The first that matches a request answers it.
    pub routes: Vec<Route<A>>,
}

pub struct Route<A> {
    pub(crate) line: &'static str,
    pub(crate) method: Method,
    pub(crate) path: &'static str,
    pub(crate) audience: A,
    pub(crate) summary: &'static str,
    pub(crate) body_limit: Size,
    pub(crate) body_time: Duration,
    pub(crate) handler: actix_web::Route,
    pub(crate) types: Types,
}

type MakeSchema = fn(&mut SchemaGenerator) -> Schema;

#[derive(Clone, Copy)]
pub(crate) enum Content {
    Json(MakeSchema),
    /// Of this media type.
    Other(&'static str),
}

impl Content {
    fn json<T: JsonSchema>() -> Self {
        Self::Json(SchemaGenerator::subschema_for::<T>)
    }
}

#[derive(Default)]
pub struct Types {
    pub(crate) path: Option<MakeSchema>,
    pub(crate) query: Option<MakeSchema>,
    pub(crate) request: Option<Content>,
    /// With none, success is 204.
    pub(crate) response: Option<Content>,
    pub(crate) other_statuses: Vec<(u16, &'static str)>,
}

/// `line` is a method and a path, such as `GET /v1/status`.
pub fn route<A, F, Args>(
    line: &'static str,
    audience: A,
    handler: F,
    summary: &'static str,
) -> Route<A>
where
    F: Handler<Args>,
    Args: FromRequest + Input + 'static,
    F::Output: Responder + Output + 'static,
{
    let mut types = Types::default();
    Args::describe(&mut types);
    F::Output::describe(&mut types);
    let (method, path) = line.split_once(' ').expect("a route is a method and a path");
    let method = method.parse().expect("a route begins with a method");
    Route {
        line,
        method,
        path,
        audience,
        summary,
        body_limit: SMALL_BODY,
        body_time: crate::http::limits::BODY_TIME,
        handler: web::to(handler),
        types,
    }
}

impl<A> Route<A> {
    #[must_use]
    pub fn body_up_to(self, body_limit: Size) -> Self {
        Self { body_limit, ..self }
    }

    /// For a body that is made as it is sent, and so may stall for long.
    #[must_use]
    pub fn body_within(self, body_time: Duration) -> Self {
        Self { body_time, ..self }
    }

    /// For a handler that makes its own `HttpResponse`, with this as JSON.
    #[must_use]
    pub fn answers<T: JsonSchema>(mut self) -> Self {
        self.types.response = Some(Content::json::<T>());
        self
    }

    /// For a handler that makes its own `HttpResponse`, of this media type.
    #[must_use]
    pub fn serves(mut self, media_type: &'static str) -> Self {
        self.types.response = Some(Content::Other(media_type));
        self
    }

    /// Another status that is not a problem, and has no body.
    #[must_use]
    pub fn or_status(mut self, status: u16, meaning: &'static str) -> Self {
        self.types.other_statuses.push((status, meaning));
        self
    }
}

/// What a handler takes.
pub trait Input {
    fn describe(_: &mut Types) {}
}

impl Input for HttpRequest {}
impl<T> Input for Data<T> {}
impl<T: Clone> Input for ReqData<T> {}

impl<T: JsonSchema> Input for Path<T> {
    fn describe(types: &mut Types) {
        types.path = Some(SchemaGenerator::subschema_for::<T>);
    }
}

impl<T: JsonSchema> Input for Query<T> {
    fn describe(types: &mut Types) {
        types.query = Some(T::json_schema);
    }
}

impl<T: JsonSchema> Input for Json<T> {
    fn describe(types: &mut Types) {
        types.request = Some(Content::json::<T>());
    }
}

impl Input for Payload {
    fn describe(types: &mut Types) {
        types.request = Some(Content::Other("application/octet-stream"));
    }
}

macro_rules! inputs {
    ($(($($part:ident)*))*) => {$(
        impl<$($part: Input),*> Input for ($($part,)*) {
            fn describe(_types: &mut Types) {
                $($part::describe(_types);)*
            }
        }
    )*};
}
inputs!(() (A) (A B) (A B C) (A B C D) (A B C D E));

/// What a handler returns.
pub trait Output {
    fn describe(_: &mut Types) {}
}

impl Output for HttpResponse {}

impl Output for &'static str {
    fn describe(types: &mut Types) {
        types.response = Some(Content::Other("text/plain"));
    }
}

impl<T: JsonSchema> Output for Json<T> {
    fn describe(types: &mut Types) {
        types.response = Some(Content::json::<T>());
    }
}

impl<T: Output> Output for Answer<T> {
    fn describe(types: &mut Types) {
        T::describe(types);
    }
}
