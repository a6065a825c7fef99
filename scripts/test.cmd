@echo off
rem Run the tests, installing what they need on first use. The arguments are those of pytest.
setlocal
cd /d "%~dp0.."
call "%~dp0install.cmd" dev
if errorlevel 1 exit /b 1
.venv\Scripts\python.exe -m pytest --numprocesses 2 %*
