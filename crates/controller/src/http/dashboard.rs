//! The dashboard's files. They hold no data, so they need no token: the page reads the API like any other client.

use axum::{Router, routing::get};
use http::header;

/// The page may load nothing from elsewhere, run no inline script, and be in no other page's frame.
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($kind:literal: $($name:literal)*;)*) => {
        &[
            ("/", "text/html; charset=utf-8", include_str!("../../dashboard/index.html")),
            $($((concat!("/dashboard/", $name), $kind, include_str!(concat!("../../dashboard/", $name))),)*)*
        ]
    };
}

/// Each file's path, type and text.
const FILES: &[(&str, &str, &str)] = files! {
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8": "page.css" "grid.css";
    "text/javascript; charset=utf-8": "api.js" "badges.js" "commands.js" "connection.js" "dom.js" "grid.js"
        "groups.js" "history.js" "main.js" "map.js" "overview.js" "panels.js" "place.js" "problems.js" "scenes.js"
        "what-if.js" "words.js";
};

pub(super) fn routes() -> Router {
    FILES.iter().fold(Router::new(), |routes, &(path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get(move || async move { (headers, text) }))
    })
}
