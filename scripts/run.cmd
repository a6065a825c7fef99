@echo off
rem Start Mull, installing it on first use. The arguments are those of `mull`.
call "%~dp0install.cmd"
if errorlevel 1 exit /b 1
"%~dp0..\.venv\Scripts\python.exe" "%~dp0..\app.py" %*
