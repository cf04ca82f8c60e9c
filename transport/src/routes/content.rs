//! The forms that the body of a request or of an answer takes.

use actix_web::body::BoxBody;
pub use actix_web::web::Json;
use actix_web::{HttpRequest, HttpResponse, Responder};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;

pub const OPEN_METRICS: &str = "application/openmetrics-text";
const BYTES: Content = Content::Other("application/octet-stream");

pub(crate) type MakeSchema = fn(&mut SchemaGenerator) -> Schema;

/// As an OpenAPI document has it.
#[derive(Clone, Copy)]
pub enum Content {
    Json(MakeSchema),
    /// Of this media type.
    Other(&'static str),
}

pub trait Described {
    const CONTENT: Option<Content>;
}

impl<T: JsonSchema> Described for Json<T> {
    const CONTENT: Option<Content> = Some(Content::Json(SchemaGenerator::subschema_for::<T>));
}

/// Bytes or a stream. A handler takes a `Payload` or returns an `HttpResponse`. A caller gives whatever
/// makes a `reqwest::Body`, or gets the `reqwest::Response`.
pub struct Raw;

impl Described for Raw {
    const CONTENT: Option<Content> = Some(BYTES);
}

/// Status 204. A caller gets `()`.
pub struct NoContent;

impl Described for NoContent {
    const CONTENT: Option<Content> = None;
}

impl Responder for NoContent {
    type Body = BoxBody;

    fn respond_to(self, _: &HttpRequest) -> HttpResponse {
        HttpResponse::NoContent().finish()
    }
}

/// The answer to `HEAD`: status 200 or 404. A caller gets the `bool`.
pub struct Exists(pub bool);

impl Described for Exists {
    const CONTENT: Option<Content> = Some(BYTES);
}

impl Responder for Exists {
    type Body = BoxBody;

    fn respond_to(self, _: &HttpRequest) -> HttpResponse {
        if self.0 { HttpResponse::Ok() } else { HttpResponse::NotFound() }.finish()
    }
}

/// JSON, or status 304 for `None`. A caller gets the `Option`.
pub struct IfChanged<T>(pub Option<T>);

impl<T: JsonSchema> Described for IfChanged<T> {
    const CONTENT: Option<Content> = Json::<T>::CONTENT;
}

impl<T: Serialize> Responder for IfChanged<T> {
    type Body = BoxBody;

    fn respond_to(self, _: &HttpRequest) -> HttpResponse {
        match self.0 {
            Some(value) => HttpResponse::Ok().json(value),
            None => HttpResponse::NotModified().finish(),
        }
    }
}
