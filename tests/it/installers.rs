//! Installers and the build code of packages are confined, and use the configured registry.
