//! The list of feedback.

use axum::response::Response;

use crate::{
    console::{fields::FormFields, request::PageRequest},
    json::json_text,
};

pub async fn list(request: PageRequest, query: FormFields) -> Response {
    let context = async { Ok(json_text!({"feedback": request.log()?.list_feedback(&query.trimmed()).await?})) };
    request.show_search("feedback.html", context).await
}
