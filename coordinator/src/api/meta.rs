//! What the coordinator says of itself and of its formats.

use actix_web::web::Json;
use transport::http::handlers::{Handled, handle};
use transport::routes::coordinator::{GetFleetFileSchema, GetOpenApi, Health, Who};

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(Health, async || "ok\n"),
        handle(GetOpenApi, async || Json(super::openapi())),
        handle(GetFleetFileSchema, async || Json(shared::fleet_file::json_schema())),
    ]
}
