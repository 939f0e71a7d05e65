//! The REST API and its OpenAPI document.
//!
//! A handler reads the request, calls one function of a lower layer and shapes the reply. The doc comments on handlers,
//! and on types that derive `ToSchema` or `IntoParams`, are published as the text of the OpenAPI document.

mod approvals;
pub mod audit;
pub mod body;
mod config;
pub mod download;
mod erase;
mod events;
mod files;
pub mod images;
mod invocations;
mod invoke;
pub mod large_reply;
mod layers;
mod learned;
mod probes;
mod reply;
pub mod request;
pub mod route;
mod rules;
pub mod skills;
mod summary;
mod switches;
pub mod tools;
mod turn;
pub mod upload;

use std::sync::Arc;

use axum::{Router, middleware};
pub use layers::drop_stray_slashes;
use utoipa::{
    Modify, OpenApi,
    openapi::{
        ContentBuilder, Ref, ResponseBuilder,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};
use utoipa_axum::{router::OpenApiRouter, routes};
use utoipa_swagger_ui::SwaggerUi;

use crate::{
    envelope::{Envelope, Failure},
    gateway::Gateway,
    provider::Provider,
    store::approvals::ApprovalStatus,
};

pub type GatewayState = axum::extract::State<Arc<Gateway>>;
pub type ApiResult<T> = Result<T, Failure>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Skillgate", description = "Lists skills as tools, runs a model's calls, and records them."),
    components(schemas(Envelope, Provider, ApprovalStatus, invoke::DryRun, tools::Mode, skills::View)),
    security(("key" = [])),
)]
struct ApiDoc;

/// Adds to the OpenAPI document what all routes have in common: the bearer key and the error reply.
struct SharedApiDetails;

impl Modify for SharedApiDetails {
    fn modify(&self, api: &mut utoipa::openapi::OpenApi) {
        let key = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        api.components.get_or_insert_default().add_security_scheme("key", key);
        let envelope = ContentBuilder::new().schema(Some(Ref::from_schema_name("Envelope"))).build();
        let error = ResponseBuilder::new().description("An error").content("application/json", envelope).build();
        // The router writes `{*name}` for a parameter that may hold slashes, which OpenAPI does not know.
        let paths = std::mem::take(&mut api.paths.paths).into_iter();
        api.paths.paths = paths.map(|(path, operations)| (path.replace("{*", "{"), operations)).collect();
        for operation in
            api.paths.paths.values_mut().flat_map(|path| [&mut path.get, &mut path.post, &mut path.delete]).flatten()
        {
            operation.responses.responses.insert("default".into(), error.clone().into());
        }
    }
}

/// Builds the whole server: the REST routes and `others`, all with the same logging, CORS and error replies.
pub fn router(gateway: &Arc<Gateway>, others: Router<Arc<Gateway>>) -> anyhow::Result<Router> {
    let (router, mut api) = OpenApiRouter::with_openapi(ApiDoc::openapi())
        .routes(routes!(tools::list_tools))
        .routes(routes!(invoke::invoke))
        .routes(routes!(files::upload_file))
        .routes(routes!(files::download_file, files::delete_file))
        .routes(routes!(route::route))
        .routes(routes!(learned::list_learned, learned::delete_learned))
        .routes(routes!(skills::list_skills))
        .routes(routes!(skills::reload_skills))
        .routes(routes!(skills::get_skill))
        .routes(routes!(skills::accept_definition))
        .routes(routes!(switches::disable_skill))
        .routes(routes!(switches::enable_skill))
        .routes(routes!(switches::pin_skill))
        .routes(routes!(switches::unpin_skill))
        .routes(routes!(config::get_config))
        .routes(routes!(config::reload_config))
        .routes(routes!(audit::search_records))
        .routes(routes!(audit::count_records))
        .routes(routes!(audit::count_outcomes))
        .routes(routes!(audit::list_feedback))
        .routes(routes!(audit::export_cases))
        .routes(routes!(audit::get_conversation))
        .routes(routes!(summary::get_summary))
        .routes(routes!(invocations::get_invocation))
        .routes(routes!(invocations::get_result))
        .routes(routes!(invocations::get_file))
        .routes(routes!(invocations::cancel_invocation))
        .routes(routes!(invocations::resolve_invocation))
        .routes(routes!(invocations::replay_invocation))
        .routes(routes!(invocations::give_feedback))
        .routes(routes!(erase::erase_user))
        .routes(routes!(approvals::list_approvals))
        .routes(routes!(approvals::get_approval))
        .routes(routes!(approvals::approve))
        .routes(routes!(approvals::deny))
        .routes(routes!(events::list_events))
        .routes(routes!(rules::list_policies))
        .routes(routes!(rules::try_policy))
        .routes(routes!(rules::list_budgets))
        .routes(routes!(probes::healthz))
        .routes(routes!(probes::readyz))
        .routes(routes!(probes::metrics))
        .split_for_parts();
    SharedApiDetails.modify(&mut api);
    // Swagger UI would otherwise send the document's address to an outside validator.
    let offline = utoipa_swagger_ui::Config::default().validator_url("none");
    let router = router
        .merge(others)
        .merge(SwaggerUi::new("/docs").url("/openapi.json", api).config(offline))
        .fallback(reply::no_route)
        .method_not_allowed_fallback(reply::wrong_method);
    let layers = tower::ServiceBuilder::new()
        .layer(middleware::from_fn_with_state(gateway.clone(), layers::identify_and_log))
        .option_layer(layers::cors(&gateway.config.http)?)
        .layer(tower_http::catch_panic::CatchPanicLayer::custom(reply::panicked));
    Ok(router.layer(layers).with_state(gateway.clone()))
}
