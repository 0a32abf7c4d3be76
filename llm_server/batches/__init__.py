"""OpenAI's Files and Batch APIs: files on disk, whose lines run in the idle lane."""
