"""Speech to text: what is said in clips and recordings, from their subtitles or from Whisper."""
