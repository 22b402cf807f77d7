//! The OpenAPI document, put together from the routes themselves.

use super::{Problem, problem};
use axum::Router;
use axum::body::Bytes;
use axum::http::header;
use serde_json::{Value, json};
use std::sync::{Arc, LazyLock};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

#[derive(OpenApi)]
#[openapi(info(title = "messagingd", description = "The HTTP API of messagingd."), components(schemas(Problem)))]
struct Head;

pub(super) fn finish(routes: OpenApiRouter) -> Router {
    let (router, document) = OpenApiRouter::with_openapi(Head::openapi()).merge(routes).split_for_parts();
    let text = Arc::new(LazyLock::new(move || Bytes::from(complete(json!(document)).to_string())));
    let serve = async move || ([(header::CONTENT_TYPE, "application/json")], Bytes::clone(&text));
    router.route("/api/v1/openapi.json", axum::routing::get(serve))
}

/// utoipa describes a flattened `Option` as "those fields or null", which an object without them does not match.
fn mend_optional_parts(value: &mut Value) {
    for part in value.get_mut("allOf").and_then(Value::as_array_mut).into_iter().flatten() {
        if part["oneOf"][1] == json!({"type": "null"}) {
            *part = json!({"anyOf": [part["oneOf"][0], {"type": "object"}]});
        }
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(mend_optional_parts),
        Value::Array(items) => items.iter_mut().for_each(mend_optional_parts),
        _ => (),
    }
}

/// Adds what holds for every route: the logins, the form of errors, and idempotency keys.
fn complete(mut document: Value) -> Value {
    mend_optional_parts(&mut document);
    document["components"]["securitySchemes"] = json!({
        "token": {"type": "http", "scheme": "bearer"},
        "password": {"type": "http", "scheme": "basic"},
    });
    document["security"] = json!([{"token": []}, {"password": []}]);
    let error = json!({
        "description": "An error.",
        "content": {problem::MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
    });
    let idempotency_key = json!({
        "name": "Idempotency-Key",
        "in": "header",
        "description": "A repeat of the request with the same key, within 24 hours, changes nothing.",
        "schema": {"type": "string"},
    });
    let Value::Object(paths) = document["paths"].take() else { return document };
    for (path, mut operations) in paths {
        for (method, operation) in operations.as_object_mut().into_iter().flatten() {
            operation["responses"]["default"] = error.clone();
            if method == "post" {
                let own = operation["parameters"].as_array().into_iter().flatten();
                operation["parameters"] = own.chain([&idempotency_key]).cloned().collect();
            }
        }
        // The router marks a parameter that may contain slashes; OpenAPI has no such mark.
        document["paths"][path.replace("{*", "{")] = operations;
    }
    document
}
