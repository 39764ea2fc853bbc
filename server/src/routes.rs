//! The routes of all protocols together, and what happens around each request.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::failure::Failure;
use crate::http::guard::{self, Guard};
use crate::http::response::json_response;
use crate::metrics::Metrics;
use crate::monitoring;
use crate::protocols::{anthropic, llama, ollama, openai};
use crate::service::Service;

/// What [`around`] needs for every request.
struct Gate {
    guard: Guard,
    metrics: Arc<Metrics>,
    /// Responses are counted by these patterns, since a client can make up any number of paths.
    patterns: Vec<&'static str>,
    verbose: bool,
}

pub fn router(service: Arc<Service>, guard: Guard, verbose: bool) -> Router {
    let own = vec![("/health", get(monitoring::health)), ("/metrics", get(monitoring::metrics))];
    let routes = [ollama::routes(), openai::routes(), anthropic::routes(), llama::routes(), own].concat();
    let patterns = routes.iter().map(|(pattern, _)| *pattern).collect();
    let gate = Arc::new(Gate { guard, metrics: service.metrics.clone(), patterns, verbose });
    let router = routes.into_iter().fold(Router::new(), |router, (pattern, methods)| router.route(pattern, methods));
    let router = router
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .fallback(async |uri: Uri| Failure::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path())))
        .with_state(service);
    // A router's own layers run after it has chosen the route, which is too late to change the path.
    Router::new().fallback_service(router).layer(middleware::from_fn_with_state(gate, around))
}

/// A path without doubled and trailing slashes, which come of joining a base URL to a route. No route reads a query.
fn tidied(uri: &Uri) -> Option<Uri> {
    let segments = Vec::from_iter(uri.path().split('/').filter(|segment| !segment.is_empty()));
    format!("/{}", segments.join("/")).parse().ok()
}

/// Guards a request, gives its failure the protocol's shape, and counts it.
async fn around(State(gate): State<Arc<Gate>>, mut request: Request, next: Next) -> Response {
    // The guard and the router must see the same path.
    if let Some(uri) = tidied(request.uri()) {
        *request.uri_mut() = uri;
    }
    let (method, path, arrived) = (request.method().clone(), request.uri().path().to_owned(), Instant::now());
    let (origin, mut response) = match gate.guard.check_browser(request.headers()) {
        Err(failure) => (None, failure.into_response()),
        Ok(origin) => match (guard::preflight(&request), gate.guard.check_key(&request)) {
            (Some(response), _) => (origin, response),
            (None, Err(failure)) => (origin, failure.into_response()),
            (None, Ok(())) => (origin, next.run(request).await),
        },
    };

    let failure = response.extensions_mut().remove::<Failure>();
    if let Some(failure) = &failure {
        let is_under =
            |root: &str| path.strip_prefix(root).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        let error_body = match () {
            () if is_under(anthropic::ROOT) => anthropic::error_body,
            () if is_under(openai::ROOT) => openai::error_body,
            () if llama::routes().iter().any(|(route, _)| *route == path) => llama::error_body,
            () => ollama::error_body,
        };
        response = (failure.status, json_response(&error_body(failure))).into_response();
    }
    let (status, headers) = (response.status(), response.headers_mut());
    headers.insert(header::SERVER, HeaderValue::from_static(concat!("onecopy/", env!("CARGO_PKG_VERSION"))));
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    headers.extend(match status {
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
        _ => None,
    });

    let leads = |route: &&str| route.split_once('{').map_or(*route == path, |(start, _)| path.starts_with(start));
    gate.metrics.count_response(gate.patterns.iter().copied().find(leads).unwrap_or("other"), status);
    // A client's own errors may quote its prompt.
    let failure = failure.filter(|_| status.is_server_error());
    if gate.verbose || failure.is_some() {
        let cause = failure.map(|failure| format!(": {}", failure.message.replace('\n', " "))).unwrap_or_default();
        let seconds = arrived.elapsed().as_secs_f64();
        log::info!("{method} {path:.200}: {} after {seconds:.3} s{cause}", status.as_u16());
    }
    response
}
