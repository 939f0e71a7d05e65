//! Which images a provider takes, and the blocks in which it takes them.

use serde_json::{Value, json};

use super::{
    Provider,
    image_check::{ImageFault, ImageFormat},
};
use crate::json::JsonView;

/// Bedrock takes no more in a message, and Anthropic takes only smaller ones in a request that has more.
const MAX_IMAGES: usize = 20;
const MAX_SIDE_PIXELS: usize = 8000;
/// OpenAI measures an image in squares with sides of this many pixels.
const PATCH_PIXELS: usize = 32;
const MAX_PATCHES: usize = 30_000;

/// An image that a model is shown.
pub struct Image {
    pub file_id: String,
    pub format: ImageFormat,
    /// The text that a message has in place of the image's base64. Whoever sends the message replaces it, so that the
    /// base64 is never in memory whole.
    pub stand_in: String,
}

/// What has become of the images among one call's files.
#[derive(Default)]
pub struct CallImages {
    pub shown: Vec<Image>,
    /// The ids of the others, each with its reason.
    pub not_shown: Vec<(String, NotShown)>,
}

/// Why a model gets only a reference to an image, in words for that model.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum NotShown {
    #[error("Images are turned off for this model.")]
    TurnedOff,
    #[error(transparent)]
    Fault(#[from] ImageFault),
    #[error("This model takes no GIF.")]
    Gif,
    #[error("It has more than {0} bytes.")]
    TooManyBytes(u64),
    #[error("It has {0}x{1} pixels, and a side may have {MAX_SIDE_PIXELS}.")]
    TooLong(usize, usize),
    #[error("It has {0}x{1} pixels, and the most is about 30 million.")]
    TooManyPixels(usize, usize),
    #[error("There are too many images at once. To see it, call skillgate_read_file with its id.")]
    NoRoom,
    #[error("It is no longer kept.")]
    Gone,
    #[error("It cannot be read now. To try again, call skillgate_read_file with its id.")]
    Unavailable,
}

/// What is left of a provider's limits on the images of one turn.
pub struct ImageBudget {
    provider: Provider,
    max_image_bytes: u64,
    bytes_left: u64,
    images_left: usize,
}

impl ImageBudget {
    /// A turn's images may fill half of the largest request once they are base64, since the request also has the rest
    /// of the conversation. An MCP client may have any model, so it gets the lowest of the limits.
    pub fn of(provider: Provider) -> Self {
        let (max_image_bytes, request_bytes) = match provider {
            Provider::Openai | Provider::OpenaiResponses => (15_000_000, 50_000_000),
            Provider::Anthropic => (3_750_000, 32_000_000),
            Provider::Gemini | Provider::GeminiInteractions => (7_000_000, 20_000_000),
            Provider::Bedrock | Provider::Mcp => (3_750_000, 20_000_000),
        };
        Self { provider, max_image_bytes, bytes_left: request_bytes / 2 / 4 * 3, images_left: MAX_IMAGES }
    }

    /// Refuses a file that need not be read to know that it does not fit.
    pub fn check_size(&self, bytes: u64) -> Result<(), NotShown> {
        if bytes > self.max_image_bytes {
            Err(NotShown::TooManyBytes(self.max_image_bytes))
        } else if bytes > self.bytes_left || self.images_left == 0 {
            Err(NotShown::NoRoom)
        } else {
            Ok(())
        }
    }

    /// Takes an image from the budget, or takes nothing and says why the provider would refuse it.
    pub fn admit(&mut self, content: &[u8]) -> Result<ImageFormat, NotShown> {
        self.check_size(content.len() as u64)?;
        let (format, imagesize::ImageSize { width, height }) = ImageFormat::read_header(content)?;
        let counts_patches = matches!(self.provider, Provider::Openai | Provider::OpenaiResponses | Provider::Mcp);
        if format == ImageFormat::Gif && matches!(self.provider, Provider::Gemini | Provider::GeminiInteractions) {
            return Err(NotShown::Gif);
        } else if width.max(height) > MAX_SIDE_PIXELS {
            return Err(NotShown::TooLong(width, height));
        } else if counts_patches && width.div_ceil(PATCH_PIXELS) * height.div_ceil(PATCH_PIXELS) > MAX_PATCHES {
            return Err(NotShown::TooManyPixels(width, height));
        }
        format.check_content(content)?;
        self.bytes_left -= content.len() as u64;
        self.images_left -= 1;
        Ok(format)
    }
}

impl Provider {
    pub(super) fn image_block(self, Image { format, stand_in: data, .. }: &Image) -> Value {
        let media_type = format.media_type();
        let url = || format!("data:{media_type};base64,{data}");
        match self {
            Self::Openai => json!({"type": "image_url", "image_url": {"url": url()}}),
            Self::OpenaiResponses => json!({"type": "input_image", "image_url": url()}),
            Self::Anthropic => {
                json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}})
            }
            Self::Gemini => json!({"inlineData": {"mimeType": media_type, "data": data}}),
            Self::GeminiInteractions => json!({"type": "image", "mime_type": media_type, "data": data}),
            Self::Bedrock => json!({"image": {"format": format.to_string(), "source": {"bytes": data}}}),
            Self::Mcp => json!({"type": "image", "data": data, "mimeType": media_type}),
        }
    }
}

/// Whether a response of Gemini names a model from before images could be inside a function's response. Such a model is
/// reported to refuse the whole request.
pub fn is_before_gemini_3(response: JsonView) -> bool {
    let model = ["modelVersion", "model_version", "model"].iter().find_map(|name| response.field(name).as_text());
    let major = || model.as_deref()?.split_once("gemini-")?.1.split(['.', '-']).next()?.parse::<u32>().ok();
    major().is_some_and(|major| major < 3)
}
