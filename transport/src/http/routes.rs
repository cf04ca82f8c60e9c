//! Routes that are described by their handlers' signatures. See [`crate::routes`] for declared ones.

use std::time::Duration;

use actix_web::web::{self, Data, Json, Path, Payload, Query, ReqData};
use actix_web::{FromRequest, Handler, HttpRequest, HttpResponse, Responder};
use schemars::{JsonSchema, SchemaGenerator};
use shared::base::units::Size;

pub use super::handlers::Api;
use super::handlers::Handled;
use super::server::Answer;
use crate::routes::Declaration;
use crate::routes::content::{Content, MakeSchema};
pub use crate::routes::{Audience, Proof};

#[derive(Default)]
pub struct Types {
    path: Option<MakeSchema>,
    query: Option<MakeSchema>,
    request: Option<Content>,
    response: Option<Content>,
}

pub fn route<A, F, Args>(
    line: &'static str,
    audience: A,
    handler: F,
    summary: &'static str,
) -> Handled<A>
where
    F: Handler<Args>,
    Args: FromRequest + Input + 'static,
    F::Output: Responder + Output + 'static,
{
    let mut types = Types::default();
    Args::describe(&mut types);
    F::Output::describe(&mut types);
    let Types { path: path_schema, query: query_schema, request, response } = types;
    let route = Declaration {
        path_schema,
        query_schema,
        request,
        response,
        ..Declaration::new(line, audience, summary)
    };
    Handled { route, handler: web::to(handler) }
}

impl<A> Handled<A> {
    pub fn body_up_to(mut self, limit: Size) -> Self {
        self.route.body_up_to(limit);
        self
    }

    pub fn body_within(mut self, time: Duration) -> Self {
        self.route.body_within(time);
        self
    }

    pub fn answers<T: JsonSchema>(mut self) -> Self {
        self.route.response = Some(Content::Json(SchemaGenerator::subschema_for::<T>));
        self
    }

    pub fn serves(mut self, media_type: &'static str) -> Self {
        self.route.serves(media_type);
        self
    }

    pub fn or_status(mut self, status: u16, meaning: &'static str) -> Self {
        self.route.or_status(status, meaning);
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
        types.request = Some(Content::Json(SchemaGenerator::subschema_for::<T>));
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
        types.response = Some(Content::Json(SchemaGenerator::subschema_for::<T>));
    }
}

impl<T: Output> Output for Answer<T> {
    fn describe(types: &mut Types) {
        T::describe(types);
    }
}
