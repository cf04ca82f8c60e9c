//! A table of routes as an OpenAPI 3.1 document.

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};
use shared::wire::Problem;

use super::handlers::{Api, Handled};
use crate::routes::content::Content;
use crate::routes::{Audience, Declaration, Proof};

impl<A: Audience> Api<A> {
    pub fn openapi(&self) -> Value {
        let mut schemas = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into())
            .into_generator();
        let mut paths = json!({});
        for Handled { route, .. } in &self.routes {
            paths[route.path][route.method.as_str().to_lowercase()] =
                operation(route, &mut schemas);
        }
        json!({
            "openapi": "3.1.0",
            "info": { "title": self.title, "version": env!("CARGO_PKG_VERSION") },
            "paths": paths,
            "components": {
                "schemas": schemas.take_definitions(true),
                "securitySchemes": {
                    "certificate": { "type": "mutualTLS", "description": "From the fleet's CA." },
                    "token": { "type": "http", "scheme": "bearer" },
                },
            },
        })
    }
}

fn operation<A: Audience>(route: &Declaration<A>, schemas: &mut SchemaGenerator) -> Value {
    let words =
        route.path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let id = words.fold(route.method.as_str().to_lowercase(), |id, word| id + "_" + word);
    let security = route.audience.proofs().iter().map(|proof| match proof {
        Proof::Certificate => json!({ "certificate": [] }),
        Proof::Token => json!({ "token": [] }),
    });
    let mut operation = json!({
        "operationId": id,
        "summary": route.summary,
        "description": format!("For {}.", route.audience.description()),
        "security": security.collect::<Vec<_>>(),
        "parameters": parameters(route, schemas),
        "responses": { "default": {
            "description": "A problem, as in RFC 9457.",
            "content": { "application/problem+json": { "schema": schemas.subschema_for::<Problem>() } },
        } },
    });
    let mut content = |content| match content {
        Content::Json(schema) => json!({ "application/json": { "schema": schema(schemas) } }),
        Content::Other(media_type) => json!({ media_type: {} }),
    };
    if let Some(request) = route.request {
        operation["requestBody"] = json!({
            "description": format!("At most {}.", route.body_limit),
            "required": true,
            "content": content(request),
        });
    }
    let responses = &mut operation["responses"];
    match route.response {
        Some(body) => {
            responses["200"] = json!({ "description": "Done.", "content": content(body) })
        }
        None => responses["204"] = json!({ "description": "Done." }),
    }
    for (status, meaning) in &route.other_statuses {
        responses[status.to_string()] = json!({ "description": meaning });
    }
    operation
}

fn parameters<A>(route: &Declaration<A>, schemas: &mut SchemaGenerator) -> Vec<Value> {
    let of_path =
        route.path_schema.map_or(json!({ "type": "string" }), |make| make(schemas).into());
    let names = route.path.split('{').skip(1).filter_map(|rest| rest.split('}').next());
    let in_path = names
        .map(|name| json!({ "name": name, "in": "path", "required": true, "schema": of_path }));
    let query: Value = route.query_schema.map(|make| make(schemas).into()).unwrap_or_default();
    let in_query = query["properties"].as_object().into_iter().flatten().map(|(name, schema)| {
        let required = query["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
        json!({ "name": name, "in": "query", "required": required, "schema": schema })
    });
    in_path.chain(in_query).collect()
}
