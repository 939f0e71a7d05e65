//! The page on which an admin sees the settings in effect, and has the file read again.

use axum::response::Response;
use serde_json::{Value, json};

use crate::{
    console::request::{PageRequest, PostedForm},
    envelope::Failure,
};

pub async fn show(request: PageRequest) -> Response {
    request.show("config.html", context(&request)).await
}

pub async fn reload(PostedForm(request, _): PostedForm) -> Response {
    let reloaded =
        async { request.gateway.reconfigurer.reload_for(&request.caller).await.map(|_| "/ui/config".into()) };
    request.submit(reloaded, "config.html", context(&request)).await
}

async fn context(request: &PageRequest) -> Result<Value, Failure> {
    Ok(json!({"config": request.gateway.reconfigurer.describe(&request.caller)?}))
}
